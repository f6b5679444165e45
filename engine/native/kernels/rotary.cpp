// Rotary position embedding, where the two halves of each head turn together.
#include "loop.h"

namespace opserve::ISA {

// out [..., 2 * half] <- first, second, cos, sin [..., half], all float32 with adjacent last axes
// Nothing is fused, so the bits are those of the separate multiplications and additions.
void rotary(const Step& step, Context& context) {
  const Operand& out = step[0];
  const int last = out.rank - 1;
  if (last < 0 || out.shape[last] % 2) return context.malformed();
  const i64 half = out.shape[last] / 2;
  for (int k = 0; k < 5; ++k) {
    const bool fits = step[k] && step[k].dtype == DType::f32 && shares_axes(step[k], out, last) &&
                      (k == 0 || step[k].shape[last] == half) &&
                      (step[k].strides[last] == 1 || step[k].shape[last] == 1);
    if (!fits) return context.malformed();
  }
  const Loop<5> loop({&out, &step[1], &step[2], &step[3], &step[4]}, last);
  context.parallel_ranges(loop.count(), 2 * half + 16, [&](i64 begin, i64 end) {
    loop.each(begin, end, [&](const i64* offsets) INLINED {
      auto row = [&](int k) INLINED { return step[k].as<float>() + offsets[k]; };
      float *to = row(0), *first = row(1), *second = row(2), *cosines = row(3), *sines = row(4);
      sweep_until_stopped<float>(context, half, [&](auto at) INLINED {
        const F32 x = at.get(first), y = at.get(second), cos = at.get(cosines), sin = at.get(sines);
        at.put(to, cos * x - sin * y), at.put(to + half, sin * x + cos * y);
      });
    });
  });
}

}  // namespace opserve::ISA
