// What the library's entry points have in common.
#pragma once

#include <cfenv>

#define JAX_NKI_EXPORT extern "C" __attribute__((visibility("default")))

namespace jax_nki {

// IEEE arithmetic for as long as it lives: XLA's threads flush denormals to zero.
class DefaultFloatEnvironment {
 public:
  DefaultFloatEnvironment() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }

  ~DefaultFloatEnvironment() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

}  // namespace jax_nki
