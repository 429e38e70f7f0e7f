// The XLA FFI handlers. `calls.py` and `uninitialized.py`, in `jax_nki/backends/cpu/`, lay out
// their operands and results.

#include "xla/ffi/api/ffi.h"

#include <algorithm>

#include "runtime/journal.h"
#include "runtime/machine.h"

namespace jax_nki {
namespace {

namespace ffi = xla::ffi;

using Integers = ffi::Span<const int64_t>;

Bytes BytesOf(const ffi::AnyBuffer& buffer) {
  return {static_cast<std::byte*>(buffer.untyped_data()),
          static_cast<int64_t>(buffer.size_bytes())};
}

template <class T>
T Present(ffi::ErrorOr<T> found) {
  Require(found.has_value(), "a buffer or an attribute is missing");
  return *found;
}

// A module that an earlier release exported has no `owner` attribute.
int64_t OwnerOf(const ffi::Dictionary& attributes) {
  return attributes.contains("owner") ? Present(attributes.get<int64_t>("owner")) : 0;
}

std::vector<Bytes> KernelBuffers(const Program& program, ffi::RemainingArgs operands,
                                 ffi::RemainingRets results) {
  std::vector<Bytes> buffers;
  size_t result = 0;
  for (const XlaBuffer& buffer : program.buffers) {
    buffers.push_back(buffer.is_result
                          ? BytesOf(*Present(results.get<ffi::AnyBuffer>(result++)))
                          : BytesOf(Present(operands.get<ffi::AnyBuffer>(buffers.size()))));
  }
  return buffers;
}

// An exception that reached XLA would crash the process.
template <class Body>
ffi::Error Guarded(Body body) {
  try {
    const DefaultFloatEnvironment environment;
    body();
    return ffi::Error::Success();
  } catch (const Malformed& error) {
    return ffi::Error::Internal(Concat("malformed NKI program: ", error.what()));
  } catch (const std::exception& error) {
    return ffi::Error::Internal(error.what());
  }
}

ffi::Error Handle(int32_t device, ffi::RunId run, ffi::ThreadPool pool,
                  ffi::BufferR1<ffi::S32> request, ffi::BufferR1<ffi::S32> rank_answers,
                  ffi::AnyBuffer inbox, ffi::RemainingArgs operands,
                  ffi::ResultBufferR1<ffi::S32> status, ffi::Result<ffi::AnyBuffer> outbox,
                  ffi::Result<ffi::AnyBuffer> workspace, ffi::RemainingRets results,
                  ffi::Dictionary attributes) {
  return Guarded([&] {
    const auto encoded = Present(attributes.get<std::string_view>("program"));
    const auto lanes = Present(attributes.get<Integers>("lanes"));
    const std::shared_ptr<const Program> program = LoadProgram(encoded);
    Require(request.size_bytes() == sizeof(Request) && status->size_bytes() == sizeof(Status),
            "the request or the status has the wrong size");
    // `lanes` holds their rank, their shape, and each input's strides.
    Require(lanes.size() > 0 && static_cast<uint64_t>(lanes[0]) < lanes.size(), "lanes is short");
    const int64_t* strides = lanes.begin() + 1 + lanes[0];
    const int32_t* answers = rank_answers.typed_data();
    Call call = {*reinterpret_cast<const Request*>(request.typed_data()),
                 KernelBuffers(*program, operands, results),
                 BytesOf(*workspace),
                 BytesOf(inbox),
                 BytesOf(*outbox),
                 {answers, answers + rank_answers.element_count()},
                 {lanes.begin() + 1, strides},
                 {strides, lanes.end()},
                 device,
                 run.run_id,
                 Present(attributes.get<bool>("faults_raise")),
                 OwnerOf(attributes)};
    call.pool = {pool.num_threads(), [&](auto task) { pool.Schedule(std::move(task)); }};
    *reinterpret_cast<Status*>(status->typed_data()) = Execute(*program, call);
  });
}

XLA_FFI_DEFINE_HANDLER(kHandler, Handle,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::DeviceOrdinal>()
                           .Ctx<ffi::RunId>()
                           .Ctx<ffi::ThreadPool>()
                           .Arg<ffi::BufferR1<ffi::S32>>()
                           .Arg<ffi::BufferR1<ffi::S32>>()
                           .Arg<ffi::AnyBuffer>()
                           .RemainingArgs()
                           .Ret<ffi::BufferR1<ffi::S32>>()
                           .Ret<ffi::AnyBuffer>()
                           .Ret<ffi::AnyBuffer>()
                           .RemainingRets()
                           .Attrs());

// Joins the pieces. One that is not negative is printed as a number, and ~i is line i of `texts`.
std::string FormatMessage(ffi::BufferR1<ffi::S32> pieces, std::string_view texts) {
  std::vector<std::string_view> lines;
  for (size_t begin = 0, end; begin <= texts.size(); begin = end + 1) {
    end = std::min(texts.find('\n', begin), texts.size());
    lines.push_back(texts.substr(begin, end - begin));
  }
  std::string message;
  for (size_t i = 0; i < pieces.element_count(); ++i) {
    const int32_t piece = pieces.typed_data()[i];
    message += piece >= 0 ? Concat(piece) : Concat(lines.at(~piece));
  }
  return message;
}

// Reports a fault that JAX code has found. The other operands pass through, aliased.
ffi::Error Report(int32_t device, ffi::BufferR0<ffi::PRED> is_fault, ffi::BufferR1<ffi::S32> pieces,
                  ffi::RemainingArgs, ffi::RemainingRets, ffi::Dictionary attributes) {
  return Guarded([&] {
    if (!*is_fault.typed_data()) return;
    const std::string message =
        FormatMessage(pieces, Present(attributes.get<std::string_view>("texts")));
    if (Present(attributes.get<bool>("faults_raise"))) throw Fault(message);
    journal::RecordFault(OwnerOf(attributes), device, message);
  });
}

XLA_FFI_DEFINE_HANDLER(kReporter, Report,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::DeviceOrdinal>()
                           .Arg<ffi::BufferR0<ffi::PRED>>()
                           .Arg<ffi::BufferR1<ffi::S32>>()
                           .RemainingArgs()
                           .RemainingRets()
                           .Attrs());

}  // namespace

JAX_NKI_EXPORT XLA_FFI_Error* jax_nki_report(XLA_FFI_CallFrame* frame) { return kReporter(frame); }
JAX_NKI_EXPORT XLA_FFI_Error* jax_nki_execute(XLA_FFI_CallFrame* frame) { return kHandler(frame); }

}  // namespace jax_nki
