#include "blas.h"

#include <atomic>

#include "errors.h"

namespace jax_nki {
namespace {

std::atomic<Sgemm> installed = nullptr;

}  // namespace

void SetSgemm(Sgemm sgemm) { installed = sgemm; }

void MultiplyByBlas(const Matrix<float>& a, const Matrix<float>& b, const Matrix<float>& c,
                    bool accumulate) {
  const Sgemm sgemm = installed;
  Require(sgemm != nullptr, "the library was not given a BLAS");
  for (const Matrix<float>& each : {a, b, c}) {
    Require(each.rows <= INT32_MAX && each.columns <= each.pitch && each.pitch <= INT32_MAX,
            "a matrix is too large for BLAS");
  }
  // BLAS is column-major, so it is asked for `c.T = b.T @ a`.
  const float alpha = 1, beta = accumulate;
  sgemm("N", "T", &c.columns, &c.rows, &a.rows, &alpha, b.data, &b.pitch, a.data, &a.pitch, &beta,
        c.data, &c.pitch);
}

}  // namespace jax_nki
