"""A/B tests in which sessions are split between two pools, which do not disturb each other."""
