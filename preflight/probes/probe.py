"""What a probe is, and how a request names one."""

import functools
import importlib.util
import re
import typing
from typing import Any, Generic, TypeVar

import msgspec

from preflight.model.answers import Answer, Ending, Failure
from preflight.model.record import Record

R = TypeVar("R")


class Probe(Record, Generic[R]):
    """A piece of active work. Its fields are the arguments, and ``run`` is called in a child.

    A probe is a class in a module of ``preflight.probes``. Its arguments may come from another
    node, so they never hold code, a command or a path to run. The module must not import torch at
    its top, because processes without torch import it to build requests.
    """

    def run(self) -> R:
        raise NotImplementedError


class Request(Record):
    """A probe in the form that travels: the name of an installed class, and its arguments."""

    name: str
    arguments: msgspec.Raw


def request_for(probe: Probe[Any]) -> Request:
    module = type(probe).__module__.removeprefix(f"{__package__}.")
    return Request(f"{module}.{type(probe).__name__}", msgspec.Raw(msgspec.json.encode(probe)))


def probe_for(request: Request) -> Probe[Any]:
    """Raises LookupError or msgspec.ValidationError unless the request fits an installed probe."""
    match = re.fullmatch(r"([a-z][a-z_]*)\.([A-Z]\w*)", request.name)
    found = None
    if match and importlib.util.find_spec(f"{__package__}.{match[1]}"):
        found = getattr(importlib.import_module(f"{__package__}.{match[1]}"), match[2], None)
    if not (isinstance(found, type) and issubclass(found, Probe)):
        raise LookupError(f"no probe named {request.name!r} is installed")
    probe: Probe[Any] = msgspec.json.decode(request.arguments, type=found)
    return probe


def typed_answer(probe: Probe[R], answer: Answer[Any]) -> Answer[R]:
    """The answer with its plain JSON value checked against what the probe returns."""
    if answer.failure is not None:
        return msgspec.structs.replace(answer, value=None)
    try:
        value: R = msgspec.convert(answer.value, _result_type(type(probe)))
    except msgspec.ValidationError as error:
        return Answer(failure=Failure(Ending.CRASHED, f"its answer was malformed: {error}"))
    return msgspec.structs.replace(answer, value=value)


@functools.cache
def _result_type(probe_class: type[Probe[Any]]) -> type:
    result: type = typing.get_type_hints(probe_class.run)["return"]
    return result
