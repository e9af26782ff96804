"""`python load_flashinfer.py NAME...`: loads groups of FlashInfer's kernels, building them first if necessary.

On a failure, the last line of the output says why, and the exit code is 1. This runs in a separate process, so that a
failure leaves nothing half imported in the rank.
"""

import pkgutil
import sys
import traceback

# The functions that describe FlashInfer's modules, by what vLLM uses them for.
MODULES = {
    "page": ["flashinfer.jit.page:gen_page_module"],
    "all_reduce": ["flashinfer.jit.comm:gen_trtllm_mnnvl_comm_module", "flashinfer.jit.comm:gen_trtllm_comm_module"],
    "latent": ["flashinfer.jit.rope:gen_rope_module", "flashinfer.jit.dsv3_optimizations:gen_concat_mla_module"],
    "blackwell_attention": ["flashinfer.jit.attention.modules:gen_trtllm_gen_fmha_module"],
}


def main(names: list[str]) -> int:
    for name in names:
        try:
            for module in MODULES[name]:
                pkgutil.resolve_name(module)().build_and_load()
        except Exception as error:
            traceback.print_exc()
            print(f"{name}: {type(error).__name__}: {str(error).strip().partition('\n')[0]}")
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
