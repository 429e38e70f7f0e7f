// What the library's entry points and worker threads have in common.
#pragma once

#include <cfenv>

#define JAX_NKI_EXPORT extern "C" __attribute__((visibility("default")))

namespace jax_nki {

// Restores IEEE arithmetic while it lives, because XLA's threads flush denormals to zero.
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
