// The XLA FFI handler that runs every compiled program. It uses XLA's C interface, which compiles in a fraction of the
// time that the C++ one takes.
#include <alloca.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "xla/ffi/api/c_api.h"

namespace {

struct Program {
  int64_t number;
  int (*entry)(const void* const* inputs, void* const* outputs, const int64_t* sizes, void* workspace);
  const char* (*message)(int status);
  const Program* next;
};

// Libraries are never unloaded, so the list only grows, and needs no lock for reading.
const Program* programs = nullptr;
pthread_mutex_t writing = PTHREAD_MUTEX_INITIALIZER;

const Program* find_program(int64_t number) {
  const Program* program = __atomic_load_n(&programs, __ATOMIC_ACQUIRE);
  while (program && program->number != number) program = program->next;
  return program;
}

XLA_FFI_Error* error(const XLA_FFI_CallFrame* frame, XLA_FFI_Error_Code code, const char* message) {
  XLA_FFI_Error_Create_Args args = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, message, code};
  return frame->api->XLA_FFI_Error_Create(&args);
}

// Every attribute is an int64, or an array of them.
const int64_t* attribute(const XLA_FFI_Attrs& attrs, const char* name) {
  for (int64_t i = 0; i < attrs.size; ++i) {
    if (attrs.names[i]->len != strlen(name) || memcmp(attrs.names[i]->ptr, name, strlen(name)) != 0) continue;
    const bool is_array = attrs.types[i] == XLA_FFI_AttrType_ARRAY;
    return static_cast<const int64_t*>(is_array ? static_cast<XLA_FFI_Array*>(attrs.attrs[i])->data
                                                : static_cast<XLA_FFI_Scalar*>(attrs.attrs[i])->value);
  }
  return nullptr;
}

// The operands, and then the results.
const XLA_FFI_Buffer& buffer(const XLA_FFI_CallFrame* frame, int64_t i) {
  const int64_t operands = frame->args.size;
  return *static_cast<const XLA_FFI_Buffer*>(i < operands ? frame->args.args[i] : frame->rets.rets[i - operands]);
}

// Each vmap adds a leading axis to every buffer, of length 1 where an operand is not batched.
int64_t position_in_batch(const XLA_FFI_Buffer& buffer, const int64_t* batch_shape, int64_t batch_rank, int64_t item) {
  int64_t position = 0, stride = 1;
  for (int64_t axis = batch_rank - 1; axis >= 0; --axis) {
    if (buffer.dims[axis] != 1) position += item % batch_shape[axis] * stride;
    stride *= buffer.dims[axis];
    item /= batch_shape[axis];
  }
  return position;
}

XLA_FFI_Error* execute(const XLA_FFI_CallFrame* frame) {
  const Program* const program = find_program(*attribute(frame->attrs, "program"));
  if (!program) {
    return error(frame, XLA_FFI_Error_Code_NOT_FOUND, "this process has not loaded the jaxtrans program; call as_jax()");
  }
  const int64_t* const bytes = attribute(frame->attrs, "bytes");
  const int64_t* const sizes = attribute(frame->attrs, "sizes");
  const XLA_FFI_Buffer& first_result = buffer(frame, frame->args.size);
  const int64_t batch_rank = first_result.rank - *attribute(frame->attrs, "result_rank");
  int64_t items = 1;
  for (int64_t axis = 0; axis < batch_rank; ++axis) items *= first_result.dims[axis];

  // As one more result, the workspace would be multiplied by vmap.
  void* workspace = nullptr;
  const int64_t workspace_bytes = *attribute(frame->attrs, "workspace_bytes");
  if (workspace_bytes > 0 && posix_memalign(&workspace, 64, size_t(workspace_bytes)) != 0) {
    return error(frame, XLA_FFI_Error_Code_RESOURCE_EXHAUSTED, "no memory for the workspace of a jaxtrans program");
  }
  const int64_t count = frame->args.size + frame->rets.size;
  void** const pointers = static_cast<void**>(alloca(size_t(count) * sizeof(void*)));
  int status = 0;
  for (int64_t item = 0; item < items && status == 0; ++item) {
    for (int64_t i = 0; i < count; ++i) {
      const int64_t position = position_in_batch(buffer(frame, i), first_result.dims, batch_rank, item);
      pointers[i] = static_cast<char*>(buffer(frame, i).data) + position * bytes[i];
    }
    status = program->entry(pointers, pointers + frame->args.size, sizes, workspace);
  }
  free(workspace);
  if (status == 0) return nullptr;
  const char* const message = program->message(status);
  return error(frame, XLA_FFI_Error_Code_FAILED_PRECONDITION, message ? message : "a jaxtrans program failed");
}

}  // namespace

extern "C" void jaxtrans_register(int64_t number, decltype(Program::entry) entry, decltype(Program::message) message) {
  pthread_mutex_lock(&writing);
  if (!find_program(number)) {
    __atomic_store_n(&programs, new Program{number, entry, message, programs}, __ATOMIC_RELEASE);
  }
  pthread_mutex_unlock(&writing);
}

extern "C" XLA_FFI_Error* jaxtrans_call(XLA_FFI_CallFrame* frame) {
  // When it registers a handler, XLA calls it once to ask which version of the interface it was built for.
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata* const metadata = reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata;
    metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    metadata->traits = 0;
    metadata->state_type_id = XLA_FFI_TypeId{0};
    return nullptr;
  }
  return execute(frame);
}
