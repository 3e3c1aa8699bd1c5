"""transformers' `generate`, with only its innermost loop replaced.

transformers still reads the arguments, and builds the logits processors and the stopping criteria that run here. So
they all keep their meaning, and a seed draws the same tokens.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from optim import hardware
from optim.accelerator import transforms
from optim.accelerator.decoding import LanguageModel
from optim.accelerator.sequences import Many, One, StepBuffers
from optim.aot.compiler import aoti
from optim.clone import clone
from optim.layers.decoder import ARCHITECTURES
from optim.layers.sampling import INVALID, Sampling
from optim.measure import tally
from optim.options import Options
from optim.quantisation.weight_only import fp8, int8

_CACHES = ("cache", "past_key_values")
_UNDERSTOOD = {"attention_mask", "position_ids", "use_cache", "logits_to_keep", *_CACHES}
_WARPERS = {"TemperatureLogitsWarper": "temperature", "TopKLogitsWarper": "top_k", "TopPLogitsWarper": "top_p"}


def is_chat_model(model: nn.Module) -> bool:
    kind = getattr(getattr(model, "config", None), "model_type", None)
    return kind in ARCHITECTURES and hasattr(model, "lm_head") and hasattr(model, "_sample")


class ChatModel:
    def __init__(self, stock: Any, packages: transforms.Packages) -> None:
        with tally.setup("transform") as self.cost, torch.inference_mode(False), torch.no_grad():
            self.original = LanguageModel(stock)
        self.variants = transforms.variants(
            self.original, packages, fp8=fp8, int8=int8, aoti=partial(aoti, store=packages.store)
        )
        self.space = StepBuffers(self.original)
        # `generate` looks its loop up on the class. The name stays, as transformers keeps tables by it.
        kind = type(stock)
        self.stock, self.host = stock, clone(stock)
        loop = {"_sample": lambda host, *args, **kwargs: host.loop(*args, **kwargs), "__module__": kind.__module__}
        self.host.__class__ = type(kind.__name__, (kind,), loop)

    def generate(
        self, options: Options, config: Any, args: tuple[Any, ...], kwargs: dict[str, Any], other: Callable[[], Any]
    ) -> Any:
        """A call that our decoder cannot serve runs transformers' own loop, over the model that `other` makes."""
        given = [name for name in (*_CACHES, "position_ids", "inputs_embeds") if kwargs.get(name) is not None]
        reason: str | None = "serves greedy search and sampling, and this is another strategy"

        def loop(input_ids: Tensor, **prepared: Any) -> Any:
            nonlocal reason
            if reason := f"takes no {given[0]}" if given else _obstacle(input_ids, **prepared):
                return type(self.stock)._sample(self.host, input_ids, **prepared)
            with torch.inference_mode(False), torch.no_grad():  # the caches outlive this call
                return self._sample(options, input_ids, **prepared)

        self.host.loop, self.host.generation_config = loop, config
        self.host.forward = wraps(self.stock.forward)(lambda *args, **kwargs: other().forward(*args, **kwargs))
        try:
            result = self.host.generate(*args, **kwargs)
        finally:
            del self.host.loop, self.host.forward
        for name in ("decoder", *{"aoti", "steady_graph"}.intersection(options.names)) if reason else ():
            tally.skip(name, f"generate took transformers' own loop, because our decoder {reason}")
        return result

    def _sample(
        self,
        options: Options,
        ids: Tensor,
        logits_processor: Sequence[Any],
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **inputs: Any,
    ) -> Any:
        tally.count("decoder")
        tally.use(self.cost)
        config, mask, device = generation_config, inputs.get("attention_mask"), self.original.table.device
        mask = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.to(ids.device).bool()
        prompts = [row[kept].to(device) for row, kept in zip(ids, mask, strict=True)]
        if len(prompts) > 1 and options.aoti:
            tally.skip("aoti", "a batch has no package, as it would need one for every number of rows")
            options = replace(options, aoti=False)
        model: Any = self.variants[options]
        given = self.space, model, options
        new = config.max_length - ids.shape[1]
        batch = One(*given, prompts[0], new) if len(prompts) == 1 else Many(*given, prompts, new)
        scores: Any = () if config.return_dict_in_generate and config.output_scores else None
        raw: Any = () if config.return_dict_in_generate and config.output_logits else None
        choose = _chooser(logits_processor, config.do_sample, model if options.fusion and scores is None else None)
        # transformers' own criteria are asked on the host, where they need not wait for the step that is running.
        on_host = all(type(criterion).__module__.startswith("transformers.") for criterion in stopping_criteria)
        ends = [criterion for criterion in stopping_criteria if hasattr(criterion, "eos_token_id")]
        for criterion in ends if on_host else ():
            criterion.eos_token_id = criterion.eos_token_id.cpu()
        written, done = ids.cpu(), torch.zeros(len(ids), dtype=torch.bool)
        logits, finished = batch.logits, None
        while not done.all():
            logits = logits.to(ids.device, torch.float32)
            tokens, processed = choose(ids, logits)
            if finished is not None:
                tokens = torch.where(finished, config._pad_token_tensor.to(ids.device), tokens)
            scores, raw = (None if kept is None else (*kept, new) for kept, new in ((scores, processed), (raw, logits)))
            ids = torch.cat((ids, tokens[:, None]), dim=1)
            seen = tokens.to("cpu", non_blocking=True)
            copied = torch.cuda.current_stream().record_event() if tokens.is_cuda else None
            # A graph's next step is queued before this token is read, so that the GPU never waits for the host.
            ahead = copied is not None and options.steady_graph and ids.shape[1] < config.max_length
            if ahead:
                logits = batch.step(tokens.to(device))
            if copied is not None:
                copied.synchronize()
            if INVALID in seen.tolist():
                raise RuntimeError("The model's logits are not finite, so no token can be drawn.")
            written = torch.cat((written, seen[:, None]), dim=1)
            if streamer is not None:
                streamer.put(seen.clone())
            stopping = stopping_criteria(written if on_host else ids, scores).cpu() & ~done
            done |= stopping
            if ends and stopping.any() and not done.all():
                finished = done.to(ids.device, copy=True)
            if not ahead and not done.all():
                logits = batch.step(tokens.to(device))
        if streamer is not None:
            streamer.end()
        if not config.return_dict_in_generate:
            return ids
        present = [name for name in _CACHES if inputs.get(name) is not None]
        caches = {name: _fill(inputs[name], batch.held(), mask, ids.shape[1] - 1) for name in present}
        output = sys.modules["transformers.generation.utils"].GenerateDecoderOnlyOutput
        return output(sequences=ids, scores=scores, logits=raw, **caches)


def _fill(cache: Any, held: list[Tensor], mask: Tensor, length: int) -> Any:
    """Put the first `length` keys and values into transformers' cache, padding and all, so that a call can go on."""
    kept = nn.functional.pad(mask, (0, length - mask.shape[1]), value=True).to(held[0].device)
    places = (kept.cumsum(1) - 1).clamp_min(0)
    keys, values = torch.stack([row[:, :, :, at] for row, at in zip(held, places, strict=True)], dim=2)
    for index, layer in enumerate(zip(keys, values, strict=True)):
        cache.update(*layer, index)
    return cache


def _obstacle(
    ids: Tensor, logits_processor: Any, stopping_criteria: Any, generation_config: Any, **inputs: Any
) -> str | None:
    """What our decoder cannot do for this call."""
    config, mask = generation_config, inputs.get("attention_mask")
    asked = {
        **inputs,
        "output_attentions": config.output_attentions,
        "output_hidden_states": config.output_hidden_states,
    }
    for name, value in asked.items():
        if name not in (*_UNDERSTOOD, "streamer") and value is not None and value is not False:
            return f"takes no {name}"
    if config.cache_implementation not in (None, "dynamic", *([] if config.return_dict_in_generate else ["static"])):
        return f"has no {config.cache_implementation} cache to give"
    if len(ids) > 1 and (reason := hardware.kernel_obstacle(ids.device) or hardware.bfloat16_obstacle(ids.device)):
        return f"takes no batch here ({reason})"
    if not ids.shape[1] or (mask is not None and (mask.shape != ids.shape or not mask[:, -1].all())):
        return "takes padding only on the left"
    return None


def _chooser(processors: Sequence[Any], sample: bool, fused: Any) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """From ids and logits to tokens and scores.

    The sampler of `fused` takes over a closing temperature, top-k and top-p, for which transformers sorts.
    """
    steps, settings = list(processors), {}
    for kind, name in reversed(_WARPERS.items()) if sample and fused is not None else ():
        last = steps[-1] if steps else None
        usual = getattr(last, "min_tokens_to_keep", 1) == 1 and getattr(last, "filter_value", -math.inf) == -math.inf
        if (
            type(last).__name__ == kind
            and type(last).__module__.startswith("transformers.")
            and usual
            and getattr(last, name)
        ):
            settings[name] = getattr(steps.pop(), name)
    rest = type(processors)(steps)  # type: ignore[call-arg]
    tensor = Sampling(**settings).tensor(fused.table.device) if settings else None

    def choose(ids: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        scores = rest(ids, logits)  # type: ignore[operator]
        if not sample:
            return scores.argmax(-1), scores
        if tensor is None:
            return torch.multinomial(scores.softmax(-1), 1).squeeze(1), scores
        # This is the noise that `torch.multinomial` draws.
        rows = zip(
            scores.to(tensor.device).split(1), torch.empty_like(scores).exponential_().to(tensor.device), strict=True
        )
        return torch.cat([fused.sampler(row.contiguous(), noise, tensor) for row, noise in rows]).to(ids.device), scores

    return choose
