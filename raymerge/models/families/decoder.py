"""A causal language model, such as Llama."""

from raymerge.models.families.family import ModelFamily


class Decoder(ModelFamily):
    generates = True
    runs_on_vllm = True
    loader = "AutoModelForCausalLM"


FAMILY = Decoder()
