"""The three requests that Skerry makes of a vLLM server, answered by `transformers` and PEFT."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import peft
import torch
import transformers


class StandIn(HTTPServer):
    request_queue_size = 128

    def __init__(self, base, fails_at_load=None, shifts_log_probs=False):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.names = []
        self.loaded = {}
        self._base = base
        self._loads_left = fails_at_load or 1 << 30
        self._shift = 1.0 if shifts_log_probs else 0.0
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def load_lora_adapter(self, lora_name, lora_path):
        self._loads_left -= 1
        assert self._loads_left, "restarting"
        model = transformers.AutoModelForCausalLM.from_pretrained(self._base)
        self.loaded[lora_name] = peft.PeftModel.from_pretrained(model, lora_path).merge_and_unload()
        self.names.append(lora_name)

    def unload_lora_adapter(self, lora_name):
        del self.loaded[lora_name]

    @torch.no_grad()
    def completions(self, model, prompt, n, seed, max_tokens, stop_token_ids, temperature, **options):
        assert options == {"top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1} | {
            "logprobs": 0,
            "return_token_ids": True,
        }
        generator = torch.Generator().manual_seed(seed)
        rows = torch.tensor([prompt] * n)
        log_probs = []
        for _ in range(max_tokens):
            all_log_probs = (self.loaded[model](rows).logits[:, -1] / temperature).log_softmax(1)
            drawn = all_log_probs.exp().multinomial(1, generator=generator)
            log_probs.append(all_log_probs.gather(1, drawn) - self._shift)
            rows = torch.cat([rows, drawn], dim=1)
        choices = []
        for ids, own in zip(rows[:, len(prompt) :].tolist(), torch.cat(log_probs, dim=1).tolist(), strict=True):
            end = next((at + 1 for at, token in enumerate(ids) if token in stop_token_ids), None)
            reason = "stop" if end else "length"
            choices.append({"token_ids": ids[:end], "logprobs": {"token_logprobs": own[:end]}, "finish_reason": reason})
        return {"choices": choices}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        try:
            status, reply = 200, getattr(self.server, self.path.removeprefix("/v1/"))(**body)
        except AssertionError as error:
            status, reply = 500, str(error)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass
