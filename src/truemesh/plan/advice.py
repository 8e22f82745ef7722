"""What would fit, when nothing does. Each suggestion has been estimated."""

from collections.abc import Iterator
from contextlib import suppress

from truemesh.errors import InputError
from truemesh.plan.estimate import Estimate
from truemesh.plan.hardware import LOCAL, known_hardware
from truemesh.plan.question import Question
from truemesh.plan.search import BUDGET, Search

_LORA_RANK, _SHORTEST_ROW, _MOST_DOUBLINGS = 16, 128, 3


def what_would_fit(search: Search, nearest: Estimate) -> list[str]:
    """Flags, each of which is enough alone. `nearest` is the layout with the least memory."""
    ways = (_unpinned, _more_devices, _larger_devices, _shorter_rows, _adapters)
    return [flags for way in ways for flags in [next(way(search, nearest), None)] if flags]


def _fits(question: Question) -> bool:
    with suppress(InputError):  # such as a model that takes no adapters
        return Search(question).first_that_fits(BUDGET // 20) is not None
    return False


def _unpinned(search: Search, nearest: Estimate) -> Iterator[str]:
    question, pins = search.question, search.pins
    for keys in [[key] for key in reversed([*pins])] + [[*pins]] * (len(pins) > 1):
        if _fits(question._replace(pins={key: pins[key] for key in pins if key not in keys})):
            # Without --devices, their number came from the mesh's flags.
            is_counted = question.recipe.mesh.ranks == question.devices and any("mesh." in key for key in keys)
            flags = " and ".join(f"--{key.replace('_', '-')}" for key in keys)
            yield f"leaving out {flags}" + f", with --devices {question.devices}" * is_counted


def _more_devices(search: Search, nearest: Estimate) -> Iterator[str]:
    question, whole = search.question, search.estimator.whole_state()
    if question.hardware.name == LOCAL and question.hardware.device == "cpu":  # more would share the same memory
        return
    # The next power of two, unless a size that was given might not divide it.
    has_sizes = any(key.startswith("mesh.") for key in search.pins)
    devices = 2 * question.devices if has_sizes else 1 << question.devices.bit_length()
    while whole / devices > question.hardware.usable_bytes:
        devices *= 2
    for count in (devices << doublings for doublings in range(_MOST_DOUBLINGS + 1)):
        larger, unit = question._replace(devices=count), count * search.pins.get("train.micro_batch", 1)
        for batch in dict.fromkeys([larger.batch, -(-larger.batch // unit) * unit]):
            if _fits(larger.changed("train", batch=batch)):
                yield f"--devices {count}" + f" --train.batch {batch}" * (batch != question.batch)


def _larger_devices(search: Search, nearest: Estimate) -> Iterator[str]:
    for hardware in sorted(known_hardware().values(), key=lambda each: each.memory_gib):
        if hardware.usable_bytes >= nearest.memory and _fits(search.question._replace(hardware=hardware)):
            yield f"--hardware {hardware.name}"


def _shorter_rows(search: Search, nearest: Estimate) -> Iterator[str]:
    seq_len, question = search.estimator.settings.data.seq_len, search.question
    # Activations shrink no faster than the row does.
    room = question.hardware.usable_bytes - search.estimator.least_memory(nearest.layout)
    wanted = nearest.parts_by_name["activations"]
    while (seq_len := seq_len // 2) >= _SHORTEST_ROW and room > 0:
        if (wanted := wanted / 2) <= room and _fits(question.changed("data", seq_len=seq_len)):
            yield f"--data.seq-len {seq_len}"


def _adapters(search: Search, nearest: Estimate) -> Iterator[str]:
    question = search.question
    if not question.recipe.lora.rank and _fits(question.changed("lora", rank=_LORA_RANK)):
        yield f"--lora.rank {_LORA_RANK}"
