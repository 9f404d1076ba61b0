// Picks the instruction set at run time.
#include "isa.h"

const struct isa *isa = &isa_portable;

const struct isa *supported_isa(int rank) {
    static const struct isa *const built[] = {
#ifdef HAVE_X86
        &isa_avx512,
        &isa_avx2,
#endif
#ifdef HAVE_NEON
        &isa_neon,
#endif
        &isa_portable,
    };
    for (size_t index = 0; index < sizeof built / sizeof *built; index++)
        if (built[index]->supported() && rank-- == 0) return built[index];
    return NULL;
}
