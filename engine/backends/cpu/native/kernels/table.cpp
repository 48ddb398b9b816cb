// Compiled once per instruction set, with that set's flags, its name and a name for its table.
#include "attention.h"
#include "matrix.h"
#include "rows.h"
#include "sampling.h"

namespace rushlight {

static_assert(TILE <= MAX_TILE && PANEL <= MAX_PANEL);

extern const Kernels TABLE;
const Kernels TABLE{TABLE_NAME, LANES,  TILE,  pack,   unpack, quantize, multiply,  norm,
                    add,        rotate, store, attend, fold,   sample,   can_sample};

}  // namespace rushlight
