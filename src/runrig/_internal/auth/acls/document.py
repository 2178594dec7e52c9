"""Reading the JSON of `--acls`. A mistake is refused, because it might leave something open."""

import json
from typing import Any, cast

from runrig._internal.auth.acls.actions import INDIVISIBLE, OBJECT_FIELD, Action
from runrig._internal.auth.acls.callers import Acls, Entity, Rule
from runrig._internal.base.spelling import suggestion

_WITHOUT_EFFECT = frozenset(
    {
        "modify_resource_provider_configs",
        "mark_resource_providers_gone",
        "view_resource_providers",
        "create_block_disks",
        "destroy_block_disks",
        "create_mount_disks",
        "destroy_mount_disks",
        "destroy_raw_disks",
    }
)
GUARDED_ENDPOINTS = (
    "/containers",
    "/containerizer/debug",
    "/files/debug",
    "/logging/toggle",
    "/metrics/snapshot",
    "/monitor/statistics",
)


def parse(text: str) -> Acls:
    """Parse the JSON of `--acls`. Raises ValueError."""
    try:
        document = json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno} is not JSON ({error.msg})") from None
    except RecursionError:
        raise ValueError("its JSON is nested too deeply") from None
    if not isinstance(document, dict):
        raise ValueError('write a JSON object, such as {"permissive": false}')
    permissive = document.pop("permissive", True)
    if permissive in ("true", "false"):  # Mesos takes these too.
        permissive = permissive == "true"
    if not isinstance(permissive, bool):
        raise ValueError("permissive must be true or false")
    ignored = tuple(sorted(document.keys() & _WITHOUT_EFFECT))
    rules = {
        cast(Action, name): _rules(name, entries)
        for name, entries in document.items()
        if name not in ignored
    }
    return Acls(rules, permissive, ignored)


def show(acls: Acls) -> str:
    """Return the ACLs as the JSON that `parse` reads."""

    def entity(given: Entity) -> dict[str, Any]:
        return {"values": sorted(given.values)} if given.type == "SOME" else {"type": given.type}

    document = {
        action: [
            {"principals": entity(who), OBJECT_FIELD[action]: entity(what)} for who, what in rules
        ]
        for action, rules in acls.rules.items()
    }
    return json.dumps({"permissive": acls.permissive, **document})


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"{name[:60]!r} is given twice in one object; merge the two")
        fields[name] = value
    return fields


def _rules(name: str, entries: Any) -> tuple[Rule, ...]:
    if name not in OBJECT_FIELD:
        hint = suggestion(name[:100], [*OBJECT_FIELD, "permissive"], "")
        raise ValueError(f"there is no ACL {name[:60]!r}; {hint}")
    if not isinstance(entries, list):
        raise ValueError(f"{name} must be a list of rules")
    rules = []
    for index, entry in enumerate(entries):
        try:
            rules.append(_rule(name, entry))
        except ValueError as error:
            raise ValueError(f"{name}[{index}]: {error}") from None
    return tuple(rules)


def _rule(action: Action, entry: Any) -> Rule:
    field = OBJECT_FIELD[action]
    if not isinstance(entry, dict) or entry.keys() != {"principals", field}:
        raise ValueError(f'a rule has exactly the fields "principals" and "{field}"')
    principals, objects = _entity("principals", entry["principals"]), _entity(field, entry[field])
    if principals.type == "SELF":
        raise ValueError("principals cannot have the type SELF")
    if action in INDIVISIBLE and objects.type not in ("ANY", "NONE"):
        raise ValueError(f"{field} must have the type ANY or NONE")
    if action == "get_endpoints" and (others := objects.values - set(GUARDED_ENDPOINTS)):
        raise ValueError(f"{min(others)[:60]!r} is not one of {', '.join(GUARDED_ENDPOINTS)}")
    return Rule(principals, objects)


def _entity(field: str, given: Any) -> Entity:
    if isinstance(given, dict) and given and given.keys() <= {"type", "values"}:
        kind, values = given.get("type", "SOME"), given.get("values", [])
        if kind in ("ANY", "NONE", "SELF"):
            return Entity(kind)
        if kind == "SOME" and isinstance(values, list) and all(type(v) is str for v in values):
            if padded := [value for value in values if value != value.strip()]:
                raise ValueError(f"{padded[0][:60]!r} begins or ends with a space")
            return Entity("SOME", frozenset(values))
    raise ValueError(f'{field} must be {{"values": ["..."]}}, or have the type ANY, NONE or SELF')
