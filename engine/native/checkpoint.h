// How a long task learns that its run has stopped. The pool looks between tasks, so only loops whose length a caller
// decides need this. What a stopped kernel leaves in its outputs is never read.
#pragma once

#include "step.h"

namespace opserve {

// Asking reads the clock, which takes about as long as 100 elements do. This many take well under a millisecond.
constexpr i64 kCheckpointElements = 1 << 16;

// Calls body(begin, end) over 0..count, and gives up between two runs of `each` if the context has stopped.
template <class Body>
INLINE void until_stopped(Context& context, i64 count, i64 each, const Body& body) {
  for (i64 begin = 0; begin < count && !(begin && context.stopped()); begin += each) {
    body(begin, lesser(count, begin + each));
  }
}

// Calls body(index) over 0..count in the same way, for items of about `elements` each.
template <class Body>
INLINE void each_until_stopped(Context& context, i64 count, i64 elements, const Body& body) {
  until_stopped(context, count, ceil_div(kCheckpointElements, elements),
                [&](i64 begin, i64 end) __attribute__((always_inline)) {
                  for (i64 index = begin; index < end; ++index) body(index);
                });
}

}  // namespace opserve
