import torch
import transformers as tf
from torch import nn

EXPERTS = 5
IDS = torch.tensor([[3, 9, 27, 17, 51, 25, 11]])


def tiny(family="mixtral"):
    sizes = dict(vocab_size=64, hidden_size=64, intermediate_size=96, moe_intermediate_size=96, num_hidden_layers=3)
    experts = dict(num_local_experts=EXPERTS, num_experts=EXPERTS, num_experts_per_tok=2)
    heads = dict(num_attention_heads=2, num_key_value_heads=1, head_dim=32, shared_expert_intermediate_size=32)
    config = tf.AutoConfig.for_model(family, **sizes, **experts, **heads, initializer_range=0.1)
    torch.manual_seed(0)
    return tf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


class Listed(nn.Module):
    """As older and hand-written models hold their experts."""

    def __init__(self):
        super().__init__()
        self.router, self.shared_experts = nn.Linear(32, 3), nn.Linear(32, 32)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(32, 48), nn.SiLU(), nn.Linear(48, 32)) for _ in range(3))

    def forward(self, x):
        shares = self.router(x).softmax(-1)
        return self.shared_experts(x) + sum(shares[:, i, None] * expert(x) for i, expert in enumerate(self.experts))
