"""CPUSHIM=script, model or timed chooses the worker."""

import os

import torch
from vllm.platforms.interface import Platform, PlatformEnum

WORKERS = {
    "model": "cpushim.worker.LlamaWorker",
    "script": "cpushim.worker.ScriptWorker",
    "timed": "cpushim.timed.TimedWorker",
}


class ShimPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = "cpu"
    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def get_device_name(cls, device_id=0):
        return "cpu"

    @classmethod
    def is_pin_memory_available(cls):
        return False

    @classmethod
    def manual_seed_all(cls, seed):
        torch.manual_seed(seed)

    @classmethod
    def check_and_update_config(cls, vllm_config):
        mode = os.environ["CPUSHIM"]
        vllm_config.parallel_config.worker_cls = WORKERS[mode]
        vllm_config.scheduler_config.async_scheduling = mode == "timed"
