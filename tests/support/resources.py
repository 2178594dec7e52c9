"""Reading resources, whatever their order, splitting and format."""


def reservation_role(resource):
    stack = resource.get("reservations")
    return stack[-1]["role"] if stack else resource.get("role", "*")


def amount(resources, name, role=None):
    """Total of a scalar; with `role`, only what is reserved for it ("*": unreserved)."""
    chosen = [r for r in resources if r["name"] == name and role in (None, reservation_role(r))]
    return round(sum(r["scalar"]["value"] for r in chosen), 3)


def port_set(resources):
    spans = [span for r in resources if r["name"] == "ports" for span in r["ranges"]["range"]]
    return {port for span in spans for port in range(span["begin"], span["end"] + 1)}


def volumes(resources):
    """Persistent volumes as `{id: size}`."""
    found = [r for r in resources if "persistence" in r.get("disk", {})]
    return {r["disk"]["persistence"]["id"]: r["scalar"]["value"] for r in found}
