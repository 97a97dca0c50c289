"""Tiny models made by transformers, and what transformers answers with them."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from mlm_pretrain.run.checkpoints import Checkpoints
from mlm_pretrain.run.folder import RunFolder, write_json
from mlm_pretrain.run.progress import Progress

CONTEXT = 128
END = 256  # after the 256 bytes
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}|{% endfor %}{{ 'a:' if add_generation_prompt }}"


def byte_tokenizer(**settings):
    """A token for each byte, so a Chinese character takes three and an emoji four. Id 0 is `!`."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({piece: number for number, piece in enumerate([*alphabet, "<end>"])}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", **settings)


def make_causal(family="gpt2", seed=0, **settings):
    shape = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2, "max_position_embeddings": CONTEXT}
    shape |= {"vocab_size": END + 1, "bos_token_id": END, "eos_token_id": END, "initializer_range": 0.3}
    if family == "llama":
        shape["intermediate_size"] = 48
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **shape | settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def save(folder, network, **tokenizer_settings):
    network.save_pretrained(folder)
    byte_tokenizer(**tokenizer_settings).save_pretrained(folder)
    return folder


def make_endless():
    """It writes `!` for far longer than any test waits."""
    network = make_causal("llama", max_position_embeddings=10**7)
    network.lm_head.weight.detach().zero_()
    return network


def make_reciter(script):
    """Whatever it is given, it puts the script's nth token at the nth position, and then ends."""
    network = make_causal(hidden_size=CONTEXT, num_hidden_layers=1, tie_word_embeddings=False).requires_grad_(False)
    for parameter in network.parameters():
        parameter.zero_()
    network.transformer.ln_f.weight.fill_(1)
    network.transformer.wpe.weight.copy_(torch.eye(CONTEXT))
    for position, token in enumerate([*byte_tokenizer()(script).input_ids[1:], END]):
        network.lm_head.weight[token, position] = 10
    return network


class Run:
    """A run of causal models, in which the checkpoint of step N continues `>` with `step N`."""

    def __init__(self, path):
        self.path, self.folder = path, RunFolder(path)
        self.folder.checkpoints.mkdir(parents=True)
        write_json(self.folder.settings, {})
        self.checkpoints = Checkpoints(self.folder)

    def keep_first(self, answer):
        self.checkpoints.keep_first(lambda folder: save(folder, make_reciter(f">{answer}")))

    def publish(self, step, broken=False):
        def fill(folder):
            save(folder, make_reciter(f">step {step}"))
            if broken:
                (folder / "model.safetensors").write_bytes(b"broken")

        self.checkpoints.add(Progress(step), fill)
        self.checkpoints.prune(keep=1, milestone_steps=100)


class Peer:
    """transformers, called as its documentation shows."""

    def __init__(self, name):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.network = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def continuation(self, text, tokens, **options):
        return self._generate(self.tokenizer(text, return_tensors="pt"), tokens, options)

    def reply(self, messages, tokens):
        roles = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(messages)]
        inputs = self.tokenizer.apply_chat_template(roles, add_generation_prompt=True, return_tensors="pt")
        return self._generate(inputs, tokens, {})

    def _generate(self, inputs, tokens, options):
        output = self.network.generate(**inputs, max_new_tokens=tokens, do_sample=False, **options)
        return self.tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
