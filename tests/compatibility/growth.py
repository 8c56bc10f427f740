"""Compares what a release had with what there is today. Each function lists the changes that are not growth."""

import math

_LOWER_BOUNDS = {"minimum": 0, "ge": 0, "exclusiveMinimum": 1, "gt": 1}
_UPPER_BOUNDS = {"maximum": 0, "le": 0, "exclusiveMaximum": 1, "lt": 1}
"""Each keyword with whether it excludes its value. Pydantic writes the short ones for a type that has a validator."""
_BOUNDS = [
    (+1, _LOWER_BOUNDS),
    (-1, _UPPER_BOUNDS),
    *((+1, {keyword: 0}) for keyword in ("minLength", "minItems", "minProperties")),
    *((-1, {keyword: 0}) for keyword in ("maxLength", "maxItems", "maxProperties")),
]
_RULES = ("pattern", "format", "multipleOf", "uniqueItems", "propertyNames")
"""Nothing tells whether one of these is looser than another, so any change counts."""


def lost_values(old, new, place=""):
    """A mapping may gain keys at any depth, and all else has to be equal."""
    if isinstance(old, dict) and isinstance(new, dict):
        gone = [f"{place}.{key} is gone" for key in old if key not in new]
        return gone + [loss for key in old if key in new for loss in lost_values(old[key], new[key], f"{place}.{key}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [loss for index, item in enumerate(old) for loss in lost_values(item, new[index], f"{place}[{index}]")]
    same = old == new and isinstance(old, bool) == isinstance(new, bool)
    return [] if same else [f"{place} was {old!r}, and is {new!r}"]


def broken_calls(old, new):
    """For the descriptions of commands or of methods."""
    breaks = [f"{name} is gone" for name in old if name not in new]
    for name in filter(new.__contains__, old):
        before, after = (dict(enumerate(side[name]["positional"])) | side[name]["named"] for side in (old, new))
        for key in before | after:
            label = f"argument {key}" if isinstance(key, int) else key
            breaks += [f"{name}: {label} {change}" for change in _parameter(before.get(key), after.get(key))]
    return breaks


def _parameter(old, new):
    if new is None:
        yield "is gone"
        return
    if new["required"] and not (old and old["required"]):
        yield "is newly required"
    if old is None:
        return
    for key in ("types", "variables"):
        if lost := set(old.get(key, ())) - set(new.get(key, ())):
            yield f"has lost the {key} {sorted(lost)}"
    if "default" in old and "default" in new and lost_values(old["default"], new["default"]):
        yield "has another default"
    if "place" in old and old["place"] != new.get("place"):
        yield "has moved"
    if old.get("turns_off") != new.get("turns_off"):
        yield "means the opposite"
    if _is_tighter(old, new):
        yield "has a tighter bound"


def _is_tighter(old, new):
    def strictness(schema, sign, keywords):
        bounds = [(sign * schema[keyword], excludes) for keyword, excludes in keywords.items() if keyword in schema]
        return max(bounds, default=(-math.inf, 0))

    return any(strictness(new, *bound) > strictness(old, *bound) for bound in _BOUNDS)


def broken_routes(old, new):
    """For OpenAPI documents. Prose, and the names of schemas and operations, are in no request or answer."""
    requests, answers = _Schemas(old, new, is_request=True), _Schemas(old, new, is_request=False)
    breaks = []
    for path, operations in old["paths"].items():
        for method, before in operations.items():
            route = f"{method.upper()} {path}"
            if (after := new["paths"].get(path, {}).get(method)) is None:
                breaks.append(f"{route} is gone")
                continue
            if after.get("security") and any(way not in after["security"] for way in before.get("security") or [{}]):
                breaks.append(f"{route} needs other credentials")
            breaks += requests.compare(_request(before), _request(after), f"{route} request")
            breaks += answers.compare(_answers(before), _answers(after), f"{route} answer")
    return breaks


def _request(operation):
    """The parameters and the body, as the fields of one object."""
    parts = {f"{one['in']}:{one['name']}": one for one in operation.get("parameters", ())}
    if body := operation.get("requestBody"):
        parts["body"] = body | {"schema": _content(body)}
    required = [name for name, part in parts.items() if part.get("required")]
    return {"properties": {name: part["schema"] for name, part in parts.items()}, "required": required}


def _answers(operation):
    return {"properties": {status: _content(answer) for status, answer in operation["responses"].items()}}


def _content(message):
    return {"properties": {media: form.get("schema", {}) for media, form in message.get("content", {}).items()}}


class _Schemas:
    """A request has to take all that it took, and an answer has to hold all that it held, in the same types."""

    def __init__(self, old_document, new_document, *, is_request):
        self._documents, self._is_request = (old_document, new_document), is_request
        self._under_way = []

    def compare(self, old, new, place):
        if (pair := (id(old), id(new))) in self._under_way:  # A schema may hold itself.
            return []
        self._under_way.append(pair)
        before, after = map(_alternatives, (old, new), self._documents)
        breaks = [change for one in before for change in self._find(one, after, place)]
        if not self._is_request and None not in (known := _types(before)) and not _types(after) <= known:
            breaks.append(f"{place} may have another type")
        self._under_way.pop()
        return list(dict.fromkeys(breaks))

    def _find(self, old, candidates, place):
        """One of today's alternatives has to stand in for the old one."""
        outcomes = [(new, list(self._changes(old, new, place))) for new in candidates if self._stands_for(old, new)]
        if not outcomes:
            what = repr(old["const"]) if "const" in old else old.get("type", "anything")
            return [f"{place} can no longer be {what}"]
        if any(not changes for _, changes in outcomes):
            return []
        # The changes to the alternative of the same name tell most, even if another alternative has fewer.
        of_namesakes = [changes for new, changes in outcomes if new.get("title") == old.get("title")]
        return min(of_namesakes or [changes for _, changes in outcomes], key=len)

    def _stands_for(self, old, new):
        types = old.get("type"), new.get("type")
        if self._is_request:
            type_fits = types[0] == types[1] or types[1] is None or types == ("integer", "number")
            return type_fits and ("const" not in new or ("const" in old and old["const"] == new["const"]))
        return types[0] in (None, types[1]) and ("const" not in old or new.get("const", old["const"]) == old["const"])

    def _changes(self, old, new, place):
        if _is_tighter(old, new):
            yield f"{place} has a tighter bound"
        for rule in _RULES:
            if rule in (new if self._is_request else old) and old.get(rule) != new.get(rule):
                yield f"{place} has another {rule}"
        if self._is_request and new.get("readOnly") and not old.get("readOnly"):
            yield f"{place} is newly read-only"
        yield from self._fields(old, new, place)
        for key in ("items", "additionalProperties"):
            before, after = old.get(key, True), new.get(key, True)
            if before is False or before is after is True:
                continue
            if after is not False:
                yield from self.compare(*({} if one is True else one for one in (before, after)), f"{place}[]")
            elif self._is_request:
                yield f"{place} takes no other keys"

    def _fields(self, old, new, place):
        before, after = _members(old), _members(new)
        was_required, is_required = set(old.get("required", ())), set(new.get("required", ()))
        if self._is_request:
            yield from (f"{place}.{name} is newly required" for name in sorted(is_required - was_required))
        for name, field in before.items():
            if name not in after:
                yield f"{place}.{name} is gone"
                continue
            if not self._is_request and name in was_required - is_required:
                yield f"{place}.{name} may be left out"
            yield from self.compare(field, after[name], f"{place}.{name}")
            if name not in was_required | is_required and self._default_differs(field, after[name]):
                yield f"{place}.{name} has another default"

    def _default_differs(self, old, new):
        """FastAPI leaves out a default of null, and Pydantic one that a factory makes."""
        has_default = "default" in old or "null" in _types(_alternatives(old, self._documents[0]))
        return has_default and bool(lost_values(old.get("default"), new.get("default")))


def _members(schema):
    by_place = {str(index): item for index, item in enumerate(schema.get("prefixItems", ()))}
    return schema.get("properties", {}) | schema.get("patternProperties", {}) | by_place


def _types(alternatives):
    return {alternative.get("type") for alternative in alternatives}


def _alternatives(schema, document):
    """The schema without references, as one alternative for each member of a union and each value of an enum."""
    rest = {key: value for key, value in schema.items() if key not in ("$ref", "anyOf", "oneOf", "enum")}
    if "$ref" in schema:
        members = [document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]]
    else:
        members = schema.get("anyOf") or schema.get("oneOf") or [{"const": value} for value in schema.get("enum", ())]
    return [one | rest for member in members for one in _alternatives(member, document)] or [schema]
