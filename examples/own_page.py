import spaces  # isort: skip  (it must be imported before torch)
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from zerostream.frontends.page.own_model import launch_model

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(NAME)


def complete(model: PreTrainedModel, prompt: str = "The sea is salty because", tokens: int = 32) -> str:
    inputs = tokenizer(prompt, return_tensors="pt").to(model.device)
    return str(tokenizer.decode(model.generate(**inputs, max_new_tokens=tokens)[0]))  # type: ignore[operator]


launch_model(AutoModelForCausalLM.from_pretrained(NAME), complete, gpu=spaces.GPU)
