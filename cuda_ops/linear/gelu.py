"""The GELU of the Triton kernels."""

import triton
import triton.language as tl


@triton.jit
def compute_normal_cdf_pdf(x: tl.tensor, APPROXIMATE: tl.constexpr) -> tuple:
    """Returns the standard normal CDF and PDF at `x`. GELU is `x * cdf`.

    The CDF is accurate to 1e-7 (Abramowitz and Stegun, 26.2.17) or, with APPROXIMATE, to 3e-4.
    """
    if APPROXIMATE:
        square = tl.minimum(x * x, 36.0)
        inner = x * (0.79750788 + square * (0.03700565 - square * 0.00035152))
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [inner], tl.float32, True, 1)
        half_derivative = 0.39875394 + square * (0.05550847 - square * 0.00087880)
        cdf = 0.5 + 0.5 * tanh
        pdf = (1.0 - tanh * tanh) * half_derivative
    else:
        pdf = tl.exp2(x * x * -0.7213475204444817 - 1.3257480647361595)
        t = 1.0 / (1.0 + 0.2316419 * tl.abs(x))
        tail = (((1.330274429 * t - 1.821255978) * t + 1.781477937) * t - 0.356563782) * t + 0.31938153
        tail *= t * pdf
        cdf = tl.where(x < 0, tail, 1.0 - tail)
    return cdf, pdf
