"""A store's global weights as a checkpoint, which `export`, `eval` and `generate` then read as any other."""

import os
from pathlib import Path

from skerry.checkpoint.format import manifest
from skerry.checkpoint.format.manifest import FileFacts, Manifest, SyncRecord
from skerry.checkpoint.format.tensors import write_parts
from skerry.checkpoint.history.folder import describe_file
from skerry.diloco import past
from skerry.diloco.invitation import provenance_of, write_files
from skerry.diloco.merge.gather import views_of
from skerry.diloco.merge.lanes import lanes_of
from skerry.diloco.merge.state import GlobalState
from skerry.diloco.replay import state_at
from skerry.diloco.transport.store import Store
from skerry.errors import InputError
from skerry.models.registry import spec_from
from skerry.parallel.parts import Part


def fetch_checkpoint(store: Store, folder: Path, trust_remote_code: bool, step: int | None, best: bool) -> None:
    """Of a step, the best, or else the latest. It has no optimizer. `folder` is empty."""
    run = store.run()
    if step is not None:
        goal = past.state_of_step(store, run, step)
    else:
        goal = past.state_of_best(store, run) if best else past.latest_header(store, run)
    invitation = store.invitation(run)
    provenance = provenance_of(invitation)
    if not invitation.is_whole and not provenance.leaves_frozen_to_base:
        raise InputError(
            f"{store.where} holds only the tensors that are trained, and this model has others. "
            "Name an island's run folder instead."
        )
    spec = spec_from(invitation.model, trust_remote_code)
    shapes = spec.shapes()
    files: dict[str, FileFacts] = {}

    def write(state: GlobalState) -> None:
        parts = {}
        for lane in state.lanes:
            for (name, box), view in zip(lane.pieces, views_of(lane, state.states[lane.index].weights), strict=True):
                parts[f"model/{name}@{box.offset[0] if box.offset else 0}"] = Part(view, box, shapes[name])
        file = f"lanes-{state.lanes[0].index:05}.safetensors"
        files[file] = write_parts(folder / file, parts)

    header = state_at(store, run, goal, lanes_of(spec), os.cpu_count() or 1, take=write)
    write_files(invitation, folder)
    for path in folder.glob("tokenizer/*"):
        files[f"tokenizer/{path.name}"] = describe_file(path)
    position = header.leases.cursors.get(invitation.data, 0)
    facts = Manifest(
        sync=SyncRecord(step=header.step, run_tokens=header.tokens, position=position, done=header.done),
        model=invitation.model,
        data=invitation.data,
        tokenizer=invitation.tokenizer,
        config=invitation.config,
        provenance=provenance,
        files=files,
    )
    (folder / manifest.MANIFEST).write_bytes(manifest.encode(facts))
