// What `jax_nki/backends/cpu/library.py` calls through ctypes.
//
// Functions that can fail return -1. They pass their message, like any other bytes, to a callback.

#include <exception>

#include "blas.h"
#include "entry.h"
#include "journal.h"
#include "machine.h"
#include "program.h"
#include "rehearsal.h"
#include "simd.h"

namespace jax_nki {
namespace {

using Sink = void (*)(const void* data, int64_t size);

void Give(Sink sink, std::string_view text) { sink(text.data(), text.size()); }

template <class Body>
int64_t Guarded(Sink sink, Body body) {
  try {
    const DefaultFloatEnvironment environment;
    return body();
  } catch (const std::exception& error) {
    Give(sink, error.what());
    return -1;
  }
}

}  // namespace

// Gives the name of the CPU level in use.
JAX_NKI_EXPORT int64_t jax_nki_initialize(Sink sink, Sgemm sgemm) {
  return Guarded(sink, [&] {
    SetSgemm(sgemm);
    Give(sink, Name(ActiveCpuLevel()));
    return 0;
  });
}

// Decodes a program without running it, and returns the size of its workspace.
JAX_NKI_EXPORT int64_t jax_nki_validate(Sink sink, const char* encoded, size_t size) {
  return Guarded(sink, [&] { return WorkspaceBytes(*LoadProgram({encoded, size})); });
}

JAX_NKI_EXPORT int64_t jax_nki_rehearse(Sink sink, const char* encoded, size_t size,
                                        int64_t budget) {
  return Guarded(sink, [&] {
    Rehearse(Program({encoded, size}), budget);
    return 0;
  });
}

// Gives each fault as its owner, a space, and its message.
JAX_NKI_EXPORT int64_t jax_nki_take_faults(Sink sink) {
  return Guarded(sink, [&] {
    for (const auto& [owner, message] : journal::TakeFaults()) {
      Give(sink, Concat(owner, " ", message));
    }
    return 0;
  });
}

// Gives the segments recorded so far, and says whether to record any more.
JAX_NKI_EXPORT int64_t jax_nki_take_segments(Sink sink, bool keep_recording) {
  return Guarded(sink, [&] {
    journal::SetRecording(keep_recording);
    const std::vector<int64_t> segments = journal::TakeSegments();
    sink(segments.data(), segments.size() * sizeof(int64_t));
    return 0;
  });
}

}  // namespace jax_nki
