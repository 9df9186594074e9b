"""All that has to look deep into a JSON body. For a heavy one it is done in another process, by `helper.py`."""

from gateway.access.tenant import Tenant
from gateway.proxy import controls, stored
from gateway.proxy.body import Body
from gateway.proxy.prompt import Prompt
from gateway.proxy.routes import CREATE_RESPONSE, Route

Vetted = tuple[Prompt | None, str]  # its prompt if it gives an engine work, and its cache salt


def vet(body: Body, route: Route, tenant: Tenant) -> Vetted:
    """Edits `body`. Raises Rejected."""
    prompt, salt = None, ""
    if not controls.SUSPECT.isdisjoint(body.fields):
        controls.remove_controls(body)
    if not route.weightless:
        prompt = Prompt(body, route.prompt)
        if tenant.cache_salt or "cache_salt" in body.fields:
            salt = controls.apply_salt(tenant, body)
            if tenant.cache_salt and prompt.has_media:
                controls.salt_media(salt, body, route.prompt)
    if route is CREATE_RESPONSE and not tenant.alone:
        body.remove("request_id")  # it would be the Response's id, and could be another's
        stored.refuse_item_references(body.get("input"))
    return prompt, salt
