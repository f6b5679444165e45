"""Work that looks at the whole store: finding damage, and removing tensors that nothing uses."""

from contextlib import suppress
from typing import Any

from opserve.errors import InUse, NotFound

from .documents import timestamp
from .faults import Damaged, Fault
from .folder import DataFolder
from .graphs import GraphFolder, all_graphs
from .tensor_file import file_of
from .tensors import Tensors

DAY = 24 * 60 * 60


def delete_tensor(folder: DataFolder, tensors: Tensors, ref: str) -> None:
    if tensors.stamp(ref) is None:
        raise NotFound(f"there is no tensor {ref}")
    with folder.changing():
        for graph in all_graphs(folder):
            for file, refs in graph.refs_by_file():
                if ref in refs:
                    raise InUse(f'graph "{graph.name}" uses tensor {ref}, in {file}; delete that version first')
        tensors.remove(ref)
        tensors.sync()


def collect(folder: DataFolder, tensors: Tensors, min_age_seconds: float = DAY) -> dict[str, Any]:
    """Remove the temporary tensors that no version uses, and whatever interrupted writes and starts left."""
    folder.remove_downloads()
    with folder.changing():
        folder.sweep()
        ages = tensors.temporary_ages()
        unused = set(ages)
        for graph in all_graphs(folder):
            graph.sweep()
            for _, refs in graph.refs_by_file():
                unused -= refs
        sizes = {ref: stamp[1] for ref in sorted(unused) if (stamp := tensors.stamp(ref))}
        old = {ref for ref in unused if ages[ref] >= min_age_seconds}
        for ref in old:
            tensors.remove(ref)
        tensors.sync()
    removed, kept = [ref for ref in sizes if ref in old], [ref for ref in sizes if ref not in old]
    return {
        "removed": removed,
        "bytes": sum(sizes[ref] for ref in removed),
        "kept": kept,
        "kept_bytes": sum(sizes[ref] for ref in kept),
        "kept_until": timestamp(min_age_seconds - min(ages[ref] for ref in kept)) if kept else None,
    }


def verify(folder: DataFolder, tensors: Tensors) -> dict[str, Any]:
    """Read every file, and report each one that cannot be used."""
    faults: list[Fault] = []
    try:
        folder.check_format()
    except Damaged as fault:
        faults.append(fault)
    with folder.unchanging():
        versions = sum(len(sound_versions(graph, tensors, faults)) for graph in all_graphs(folder))
    refs = tensors.refs()
    for ref in refs:
        try:
            with suppress(NotFound):  # Deleted meanwhile: hashing takes too long to hold the lock for.
                tensors.check(ref)
        except Fault as fault:
            faults.append(fault)
    return {"tensors": len(refs), "versions": versions, "problems": [fault.problem() for fault in faults]}


def sound_versions(graph: GraphFolder, tensors: Tensors, faults: list[Fault]) -> list[int]:
    """The versions that can be read and whose tensors are there. What is wrong with the rest is added to `faults`."""
    try:
        numbers = graph.index().versions
    except Fault as fault:
        faults.append(fault)
        numbers = graph.mended_index().versions if isinstance(fault, Damaged) else ()
    sound = []
    for number in numbers:
        try:
            missing = [ref for ref in graph.version(number).tensors if tensors.stamp(ref) is None]
        except Fault as fault:
            faults.append(fault)
            continue
        faults += (Damaged(file_of(ref), f"it is missing, and {graph.file_of(number)} uses it") for ref in missing)
        if not missing:
            sound.append(number)
    return sound
