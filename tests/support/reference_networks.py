"""Forward passes that share no code with mlxq: PyTorch's and transformers'."""

import json

import numpy as np
import torch
from stock_mlx_lm import TOKENS
from torch.nn import functional as F


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def assert_close(found, wanted, tolerance=1e-4):
    assert np.abs(wanted).max() > 0.5, "logits this small would hide a fault"
    np.testing.assert_allclose(found, wanted, atol=tolerance, rtol=0)


def random_model(model_type, **settings):
    """A transformers model whose every parameter, norms too, moves its logits."""
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and "inv_freq" not in name:
            tensor += 0.08 * torch.randn_like(tensor)
    return model


def weights_of(model):
    tied = model.config.tie_word_embeddings
    weights = model.state_dict().items()
    return {name: w.numpy() for name, w in weights if not (tied and name == "lm_head.weight")}


@torch.no_grad()
def transformers_logits(model, tokens=TOKENS):
    return model(torch.tensor(tokens)).logits.float().numpy()


def _attention(q, k, v):
    """Each is [1, length, heads, size]."""
    q, k, v = (part.transpose(1, 2) for part in (q, k, v))
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return mixed.transpose(1, 2).flatten(2)


def meta_logits(weights, heads=8, eps=1e-5, theta=10000.0, speeds=None):
    """Meta's Llama on its own names: RoPE multiplies adjacent pairs as complex numbers."""
    w = {name.removesuffix(".weight"): torch.tensor(array) for name, array in weights.items()}
    x = w["tok_embeddings"][torch.tensor(TOKENS)]
    size = x.shape[-1] // heads
    speeds = theta ** -(torch.arange(0, size, 2) / size) if speeds is None else speeds
    turns = torch.exp(1j * torch.outer(torch.arange(TOKENS.size), speeds))[:, None]

    def norm(x, name):
        return F.rms_norm(x, x.shape[-1:], w[name], eps)

    def rotated(x):
        return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turns).flatten(
            3
        )

    for at in (f"layers.{n}." for n in range(sum(name.endswith(".wq") for name in w))):
        h = norm(x, at + "attention_norm")
        q, k, v = (F.linear(h, w[f"{at}attention.w{r}"]).unflatten(-1, (-1, size)) for r in "qkv")
        x = x + F.linear(_attention(rotated(q), rotated(k), v), w[at + "attention.wo"])
        gate, up = (F.linear(norm(x, at + "ffn_norm"), w[f"{at}feed_forward.w{n}"]) for n in (1, 3))
        x = x + F.linear(F.silu(gate) * up, w[at + "feed_forward.w2"])
    return F.linear(norm(x, "norm"), w["output"]).numpy()


@torch.no_grad()
def plain_gpt_logits(weights, heads, activation="gelu", eps=1e-5, norm_first=True, tokens=TOKENS):
    """Through PyTorch's own encoder layer, with a causal mask."""
    w = {name: torch.tensor(array) for name, array in weights.items()}
    x = w["embedding.weight"][tokens] + w["position_embedding.weight"][: tokens.size]
    width, hidden = x.shape[-1], len(w["layers.0.mlp.0.bias"])
    names = {"self_attn.out_proj": "attention.out_proj", "linear1": "mlp.0", "linear2": "mlp.2"}
    names |= {"norm1": "layer_norm1", "norm2": "layer_norm2"}
    for at in ("layers.0.", "layers.1."):
        layer = torch.nn.TransformerEncoderLayer(
            width, heads, hidden, 0, activation, eps, batch_first=True, norm_first=norm_first
        )
        state = {}
        for part in ("weight", "bias"):
            state |= {f"{theirs}.{part}": w[f"{at}{ours}.{part}"] for theirs, ours in names.items()}
            projections = [w[f"{at}attention.{role}_proj.{part}"] for role in "qkv"]
            state[f"self_attn.in_proj_{part}"] = torch.cat(projections)
        layer.load_state_dict(state)
        x = layer(x, torch.nn.Transformer.generate_square_subsequent_mask(tokens.size))
    x = F.layer_norm(x, (width,), w["layer_norm.weight"], w["layer_norm.bias"], eps)
    return F.linear(x, w["output_head.weight"], w["output_head.bias"]).numpy()


def positional_olmo_logits(weights, heads):
    """AI2's other settings: learned positions, biases, norms with weights, and a tied head."""
    w = {name.removeprefix("model.transformer."): torch.tensor(a) for name, a in weights.items()}

    def norm(x, name):
        return F.layer_norm(x, x.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"])

    def linear(x, name):
        return F.linear(x, w[f"{name}.weight"], w[f"{name}.bias"])

    x = w["wte.weight"][TOKENS] + w["wpe.weight"][: TOKENS.size]
    for at in ("blocks.0.", "blocks.1."):
        fused = linear(norm(x, at + "attn_norm"), at + "att_proj")
        parts = (part.unflatten(-1, (heads, -1)) for part in fused.chunk(3, -1))
        x = x + linear(_attention(*parts), at + "attn_out")
        up, gate = linear(norm(x, at + "ff_norm"), at + "ff_proj").chunk(2, -1)
        x = x + linear(F.silu(gate) * up, at + "ff_out")
    return F.linear(norm(x, "ln_f"), w["wte.weight"]).numpy()
