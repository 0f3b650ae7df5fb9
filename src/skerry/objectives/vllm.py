"""Answers from a user's vLLM server, which is given the run's adapters before each step."""

import json
import os
import secrets
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import astuple
from functools import partial
from pathlib import Path
from typing import Any

import torch
import urllib3
from safetensors.torch import save_file

from skerry.config import Config
from skerry.errors import InputError, RunError, first_line
from skerry.models import peft
from skerry.models.build import Model
from skerry.models.hub import ModelSource
from skerry.models.spec import ModelSpec
from skerry.models.tuning import TunedSpec
from skerry.objectives.sampling import Answer, Limits, Request
from skerry.parallel.mesh import Box
from skerry.parallel.parts import Region, Route
from skerry.parallel.world import World

_FOLDER = "served"
_MOST_REQUESTS = 128
_CONNECTING_SECONDS = 10
_HINTS = {
    401: " Set VLLM_API_KEY to its key.",
    404: " Start it with VLLM_ALLOW_RUNTIME_LORA_UPDATING=True and --enable-lora, where it can read the run folder.",
}


def check_can_be_served(spec: ModelSpec) -> None:
    is_plain = isinstance(spec, TunedSpec) and spec.lora and not any(own.experts for own in spec.adapted.values())
    if not is_plain or any(".lora_" not in name for name in filter(spec.trains, spec.shapes())):
        raise InputError(
            "objective.server needs a run that trains nothing but LoRA adapters, on matrices other than stacked "
            "experts. Set lora.rank, and neither lora.also_train nor lora.train_tokens; or remove it."
        )


class VllmServer:
    """Only rank 0 talks to it."""

    def __init__(self, config: Config, model: Model, world: World) -> None:
        assert config.objective.server
        self._url = config.objective.server.rstrip("/").removesuffix("/v1")
        self._model = model
        self._world = world
        self._folder = Path(config.run.dir).absolute() / _FOLDER
        self._regions = [Region(name, Box.whole(part.shape), owner=0) for name, part in model.trained.items()]
        self._route = Route(world, model.trained, self._regions)
        key = os.environ.get("VLLM_API_KEY")
        self._http = urllib3.PoolManager(
            maxsize=_MOST_REQUESTS,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            retries=False,
            timeout=urllib3.Timeout(connect=_CONNECTING_SECONDS, read=config.parallel.timeout),
        )

    def _post(self, path: str, body: dict[str, object]) -> bytes:
        try:
            response = self._http.request("POST", f"{self._url}/v1/{path}", json=body)
        except urllib3.exceptions.HTTPError as error:
            raise RunError(f"the server at {self._url} does not answer: {first_line(error)}.") from None
        if response.status != 200:
            said = response.data[:300].decode(errors="replace")
            hint = _HINTS.get(response.status, "")
            raise RunError(f"the server at {self._url} refuses {path}, with status {response.status}: {said!r}.{hint}")
        return response.data

    def _gathered(self) -> dict[str, torch.Tensor]:
        """The adapters, on rank 0. Collective."""
        wholes = {number: torch.empty(self._regions[number].box.shape) for number in self._route.owned}
        tensors = {name: part.tensor for name, part in self._model.trained.items()}
        for whole, piece in self._route.gather(tensors, torch.float32).pairs(wholes):
            whole.copy_(piece)
        return {self._regions[number].name: whole for number, whole in wholes.items()}

    def _write(self, adapters: dict[str, torch.Tensor], folder: Path) -> None:
        spec = self._model.spec
        assert isinstance(spec, TunedSpec)
        assert spec.lora
        declared = {own: name for name, own in spec.files.declared_names().items()}
        modules = {name: declared.get(name, name).rpartition(".")[0] for name in spec.adapted}
        tensors = {
            peft.PREFIX + module + ending: adapters[own]
            for name, module in modules.items()
            for own, ending in zip(peft.adapter_of(name), (peft.DOWN, peft.UP), strict=True)
        }
        is_transposed = any(own.is_transposed for own in spec.adapted.values())
        rank, alpha = spec.lora.rank, spec.lora.alpha
        settings = peft.adapter_config(ModelSource(""), rank, alpha, 0.0, modules.values(), [], is_transposed)
        folder.mkdir(parents=True)
        save_file(tensors, folder / peft.WEIGHTS)
        (folder / peft.CONFIG).write_text(json.dumps(settings))

    def _group(self, name: str, limits: Limits, temperature: float, request: Request) -> list[Answer]:
        body = {
            "model": name,
            "prompt": request.prompt,
            "n": len(request.seeds),
            "seed": request.seeds[0] >> 1,  # It adds each answer's number, within 63 bits.
            "max_tokens": limits.room_after(request.prompt),
            "stop_token_ids": sorted(limits.stops),
            "temperature": temperature,
            # The server would otherwise take these from the model's own settings.
            "top_p": 1.0,
            "top_k": -1,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "logprobs": 0,
            "return_token_ids": True,
        }
        reply = self._post("completions", body)
        with suppress(ValueError, TypeError, KeyError):
            choices: list[dict[str, Any]] = json.loads(reply)["choices"]
            answers = [
                Answer(list(own["token_ids"]), list(own["logprobs"]["token_logprobs"]), own["finish_reason"] == "stop")
                for own in choices
            ]
            if len(answers) == len(request.seeds) and all(_is_whole(own, request, limits) for own in answers):
                return answers
        raise RunError(f"the server at {self._url} does not give the ids and log-probabilities of its answers.")

    def _ask(
        self, adapters: dict[str, torch.Tensor], requests: Sequence[Request], limits: Limits, temperature: float
    ) -> list[list[tuple]]:
        name = f"skerry-{secrets.token_hex(8)}"  # Under a name or a path that it has met, it would use stale caches.
        try:
            self._write(adapters, self._folder / name)
            self._post("load_lora_adapter", {"lora_name": name, "lora_path": str(self._folder / name)})
            try:
                with ThreadPoolExecutor(_MOST_REQUESTS) as pool:
                    groups = list(pool.map(partial(self._group, name, limits, temperature), requests))
            finally:
                self._post("unload_lora_adapter", {"lora_name": name})
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)
        return [list(map(astuple, group)) for group in groups]

    def answers_to(self, requests: Sequence[Request], limits: Limits, temperature: float) -> list[list[Answer]]:
        """Raises RunError. Collective."""
        adapters = self._gathered()
        groups = self._world.host.on_rank_zero(lambda: self._ask(adapters, requests, limits, temperature))
        return [[Answer(*fields) for fields in group] for group in groups]


def _is_whole(answer: Answer, request: Request, limits: Limits) -> bool:
    has_all = 0 < len(answer.ids) == len(answer.log_probs) <= limits.room_after(request.prompt)
    return has_all and all(isinstance(own, int | float) for own in answer.log_probs) and min(answer.ids) >= 0
