"""Features of the target CPU.

They only size register tiles, select between equivalent instruction patterns and weight cost estimates. Exact
results and saved files do not depend on them.
"""

import llvmlite.binding

from fastneighbors.core.jit.cpu_target import has_cpu_feature

IS_X86 = llvmlite.binding.get_process_triple().startswith("x86_64")
HAS_AVX512 = has_cpu_feature("avx512bw")
HAS_BYTE_DOT = has_cpu_feature("ssse3")  # Whether `dot_byte_pairs` compiles to one instruction.
