"""Config keys and tensors that any writer may add, and that leave the weights' values as they are.

They tell who made a file and how, or serve a feature that we do not run. Whatever is not known to be so is refused.
"""

import re

# A key with one of these words records where a file came from, or how its codes were chosen...
_HISTORY = """
    author authors calib calibration comment comments commit contact created creator dataset datasets date description
    exported exporter generated generator homepage library licence license meta metadata note notes producer provenance
    provider publisher revision seed timestamp tool toolkit url version versions writer
"""
# ...unless it also has one of these, as in `packing_version`.
_STORAGE = """
    bits block codebook dtype format group hadamard interleave layout order pack packed packing rotate rotation scale
    scales shuffle swizzle tile transform zero
"""
_HISTORY_WORDS, _STORAGE_WORDS = frozenset(_HISTORY.split()), frozenset(_STORAGE.split())
_ORIGINS = "base_model made_by model_name model_name_or_path original_model quantized_by source source_model"
_TUNING = """
    amp batch_size damp_percent device_map disable_opt_rtn dynamic_max_gap enable_adam enable_alg_ext
    enable_deterministic_algorithms enable_full_range enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input
    enable_torch_compile gradient_accumulate_steps iters low_cpu_mem_usage low_gpu_mem_usage lr lr_scheduler minmax_lr
    momentum n_blocks n_samples nblocks not_use_best_mse nsamples num_samples optimizer sampler seqlen tokenizer
    train_bs true_sequential use_quant_input
"""
# auto-round's integer inputs have 4 bits or zero points, or are left to the server. They stay in float.
_INPUTS = "act_bits act_data_type act_dynamic act_group_size act_sym"
# Each layer's own tensors show whether it is quantized.
_CHOICE_OF_LAYERS = """
    block_name_to_quantize exclude_modules ignore ignored_layers ignored_layers_match_mode modules_in_block_to_quantize
    modules_to_convert modules_to_not_convert packed_modules_mapping quant_block_list supported_types
    to_quant_block_names
"""
_KEYS = frozenset(f"{_ORIGINS} {_TUNING} {_INPUTS} {_CHOICE_OF_LAYERS}".split())
# Attention and its cache stay in float, so they need none of what would round them.
_ATTENTION_KEY = re.compile(r"kv_cache(_\w+)?|static_(kv|attention)_\w+|(kv|fa)_quant_type")
_ATTENTION_TENSOR = re.compile(
    r"(attn|attention)\w*\.((q|k|v|kv|prob)_(scale|zero_point)|[qkv]_proj\.([qkv]_(scale|bias|zero_point)))$"
    r"|\.[kv]_proj\.output_(scale|zero_point)$|\.kv_scale$|\.(kv_cache_|fa_[qkv]\.)(scale|offset)$"
)


def is_harmless_key(key: str) -> bool:
    """For a key in lower case that its reader did not ask for."""
    words = set(re.split(r"[\W_]+", key))
    is_history = bool(words & _HISTORY_WORDS) and not words & _STORAGE_WORDS
    return is_history or key in _KEYS or key.startswith("_") or bool(_ATTENTION_KEY.fullmatch(key))


def serves_quantized_attention(tensor_name: str) -> bool:
    return bool(_ATTENTION_TENSOR.search(tensor_name))
