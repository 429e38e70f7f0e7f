// The XLA FFI handler. Its operands and results are laid out by `jax_nki/backends/cpu/calls.py`.

#include "xla/ffi/api/ffi.h"

#include "entry.h"
#include "errors.h"
#include "machine.h"
#include "program.h"

namespace jax_nki {
namespace {

namespace ffi = xla::ffi;

using Integers = ffi::Span<const int64_t>;

Bytes BytesOf(const ffi::AnyBuffer& buffer) {
  return {static_cast<std::byte*>(buffer.untyped_data()),
          static_cast<int64_t>(buffer.size_bytes())};
}

template <class T>
T Present(ffi::ErrorOr<T> buffer) {
  Require(buffer.has_value(), "a buffer is missing");
  return *buffer;
}

std::vector<Bytes> KernelBuffers(const Program& program, ffi::RemainingArgs operands,
                                 ffi::RemainingRets results) {
  std::vector<Bytes> buffers;
  size_t result = 0;
  for (const Buffer& buffer : program.buffers) {
    buffers.push_back(buffer.is_result
                          ? BytesOf(*Present(results.get<ffi::AnyBuffer>(result++)))
                          : BytesOf(Present(operands.get<ffi::AnyBuffer>(buffers.size()))));
  }
  return buffers;
}

ffi::Error Handle(int32_t device, ffi::BufferR0<ffi::S32> command,
                  ffi::BufferR1<ffi::S32> rank_answers, ffi::AnyBuffer inbox,
                  ffi::RemainingArgs operands, ffi::ResultBufferR1<ffi::S32> status,
                  ffi::Result<ffi::AnyBuffer> outbox, ffi::Result<ffi::AnyBuffer> workspace,
                  ffi::RemainingRets results, std::string_view encoded, Integers lanes,
                  bool faults_raise) {
  try {
    const DefaultFloatEnvironment environment;
    const std::shared_ptr<const Program> program = LoadProgram(encoded);
    Require(status->element_count() == 2, "the status has the wrong size");
    // `lanes` holds their rank, their shape, and each input's strides.
    Require(lanes.size() > 0 && static_cast<uint64_t>(lanes[0]) < lanes.size(), "lanes is short");
    const int64_t* strides = lanes.begin() + 1 + lanes[0];
    const int32_t* answers = rank_answers.typed_data();
    const Call call = {static_cast<Command>(*command.typed_data()),
                       KernelBuffers(*program, operands, results),
                       BytesOf(*workspace),
                       BytesOf(inbox),
                       BytesOf(*outbox),
                       {answers, answers + rank_answers.element_count()},
                       {lanes.begin() + 1, strides},
                       {strides, lanes.end()},
                       device,
                       faults_raise};
    const Status outcome = Execute(*program, call);
    status->typed_data()[0] = outcome.pending;
    status->typed_data()[1] = outcome.lane;
    return ffi::Error::Success();
  } catch (const Malformed& error) {
    return ffi::Error::Internal(Concat("malformed NKI program: ", error.what()));
  } catch (const std::exception& error) {
    return ffi::Error::Internal(error.what());
  }
}

XLA_FFI_DEFINE_HANDLER(kHandler, Handle,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::DeviceOrdinal>()
                           .Arg<ffi::BufferR0<ffi::S32>>()
                           .Arg<ffi::BufferR1<ffi::S32>>()
                           .Arg<ffi::AnyBuffer>()
                           .RemainingArgs()
                           .Ret<ffi::BufferR1<ffi::S32>>()
                           .Ret<ffi::AnyBuffer>()
                           .Ret<ffi::AnyBuffer>()
                           .RemainingRets()
                           .Attr<std::string_view>("program")
                           .Attr<Integers>("lanes")
                           .Attr<bool>("faults_raise"));

}  // namespace

JAX_NKI_EXPORT XLA_FFI_Error* jax_nki_execute(XLA_FFI_CallFrame* frame) { return kHandler(frame); }

}  // namespace jax_nki
