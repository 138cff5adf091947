#pragma once

namespace wrapq {

/// Ends LibTorch's idle threads, which would spin for milliseconds on cores that another pool is about to
/// need. Its next parallel loop starts new ones.
void rest_threads();

}  // namespace wrapq
