#include "core/threads.h"

#ifdef _OPENMP
#include <omp.h>
// A LibTorch may bring an OpenMP from before 5.0.
#pragma weak omp_pause_resource_all
#endif

namespace wrapq {

void rest_threads() {
#ifdef _OPENMP
  if (omp_pause_resource_all != nullptr && omp_get_max_threads() > 1) omp_pause_resource_all(omp_pause_soft);
#endif
}

}  // namespace wrapq
