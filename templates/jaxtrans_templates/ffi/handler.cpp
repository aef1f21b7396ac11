// The XLA FFI handler that runs every compiled program. It uses XLA's C interface, which compiles in a fraction of the
// time that the C++ one takes.
//
// Python registers a program under a number. When XLA builds an executable, it instantiates each call in it, and the
// program cannot be released until that executable is destroyed. Only XLA knows when no call is pending any more.
#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <new>
#include <string_view>
#include <utility>
#include <vector>

#include "xla/ffi/api/c_api.h"

namespace {

struct Program {
  int (*entry)(const void* const* inputs, void* const* outputs, const int64_t* sizes, void* workspace);
  const char* (*message)(int status);
  std::vector<void*> weights;
};

// One call in an executable.
struct Call {
  std::shared_ptr<const Program> program;
  std::vector<int64_t> item_bytes;  // for each operand and result, without the axes that vmap adds
  std::vector<int64_t> sizes;
  int64_t result_rank;
  size_t workspace_bytes;
};

struct Registry {
  std::mutex mutex;
  std::map<int64_t, std::shared_ptr<const Program>> programs;
};

// Never destroyed, since executables may outlive static objects.
Registry& registry = *new Registry;

// Memory for one call. The largest block is kept for the next one, because fresh memory costs a page fault every 4 KB.
class Workspace {
 public:
  explicit Workspace(size_t bytes) {
    if (bytes == 0) return;
    {
      const std::lock_guard<std::mutex> lock(mutex);
      if (idle.bytes >= bytes) std::swap(block_, idle);
    }
    if (!block_.data) block_ = {operator new(bytes, alignment, std::nothrow), bytes};
  }

  ~Workspace() {
    if (!block_.data) return;
    if (block_.bytes <= most_idle_bytes) {
      const std::lock_guard<std::mutex> lock(mutex);
      if (block_.bytes > idle.bytes) std::swap(block_, idle);
    }
    operator delete(block_.data, alignment);
  }

  void* data() const { return block_.data; }

 private:
  struct Block {
    void* data;
    size_t bytes;
  };

  static constexpr std::align_val_t alignment{64};
  static constexpr size_t most_idle_bytes = size_t{1} << 30;
  static inline std::mutex mutex;
  static inline Block idle{};
  Block block_{};
};

XLA_FFI_Error* error(const XLA_FFI_CallFrame* frame, XLA_FFI_Error_Code code, const char* message) {
  XLA_FFI_Error_Create_Args args = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, message, code};
  return frame->api->XLA_FFI_Error_Create(&args);
}

// Every attribute is an array of int64.
std::vector<int64_t> attribute(const XLA_FFI_Attrs& attrs, std::string_view name) {
  for (int64_t i = 0; i < attrs.size; ++i) {
    if (std::string_view(attrs.names[i]->ptr, attrs.names[i]->len) != name) continue;
    const auto* const array = static_cast<const XLA_FFI_Array*>(attrs.attrs[i]);
    const auto* const first = static_cast<const int64_t*>(array->data);
    return {first, first + array->size};
  }
  return {};
}

const XLA_FFI_Buffer& as_buffer(const void* buffer) { return *static_cast<const XLA_FFI_Buffer*>(buffer); }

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

XLA_FFI_Error* execute(const XLA_FFI_CallFrame* frame, const Call& call) {
  const Program& program = *call.program;
  const XLA_FFI_Buffer& first_result = as_buffer(frame->rets.rets[0]);
  const int64_t batch_rank = first_result.rank - call.result_rank;
  int64_t items = 1;
  for (int64_t axis = 0; axis < batch_rank; ++axis) items *= first_result.dims[axis];

  // As one more result, the workspace would be multiplied by vmap.
  const Workspace workspace(call.workspace_bytes);
  if (call.workspace_bytes > 0 && !workspace.data()) {
    return error(frame, XLA_FFI_Error_Code_RESOURCE_EXHAUSTED, "no memory for the workspace of a jaxtrans program");
  }
  const int64_t operand_count = frame->args.size, result_count = frame->rets.size;
  thread_local std::vector<void*> pointers;
  pointers.resize(operand_count + program.weights.size() + result_count);
  void** const inputs = pointers.data();
  void** const outputs = std::copy(program.weights.begin(), program.weights.end(), inputs + operand_count);
  for (int64_t item = 0; item < items; ++item) {
    const auto item_in = [&](const XLA_FFI_Buffer& buffer, int64_t bytes) {
      return static_cast<char*>(buffer.data) + position_in_batch(buffer, first_result.dims, batch_rank, item) * bytes;
    };
    for (int64_t i = 0; i < operand_count; ++i) inputs[i] = item_in(as_buffer(frame->args.args[i]), call.item_bytes[i]);
    for (int64_t i = 0; i < result_count; ++i) {
      outputs[i] = item_in(as_buffer(frame->rets.rets[i]), call.item_bytes[operand_count + i]);
    }
    if (const int status = program.entry(inputs, outputs, call.sizes.data(), workspace.data())) {
      const char* const message = program.message(status);
      return error(frame, XLA_FFI_Error_Code_FAILED_PRECONDITION, message ? message : "a jaxtrans program failed");
    }
  }
  return nullptr;
}

std::shared_ptr<const Program> find_program(int64_t number) {
  const std::lock_guard<std::mutex> lock(registry.mutex);
  const auto found = registry.programs.find(number);
  return found == registry.programs.end() ? nullptr : found->second;
}

}  // namespace

extern "C" {

// XLA gives the type of `Call` its number when Python registers it.
XLA_FFI_TypeId jaxtrans_call_type = {0};
XLA_FFI_TypeInfo jaxtrans_call_type_info = {XLA_FFI_TypeInfo_STRUCT_SIZE, nullptr,
                                            [](void* call) { delete static_cast<Call*>(call); }};

void jaxtrans_register(int64_t number, decltype(Program::entry) entry, decltype(Program::message) message,
                       void* const* weights, int64_t weight_count) {
  const std::lock_guard<std::mutex> lock(registry.mutex);
  registry.programs[number] = std::make_shared<Program>(Program{entry, message, {weights, weights + weight_count}});
}

// False while an executable calls the program.
bool jaxtrans_release(int64_t number) {
  const std::lock_guard<std::mutex> lock(registry.mutex);
  return registry.programs[number].use_count() <= 1 && registry.programs.erase(number);
}

XLA_FFI_Error* jaxtrans_call(XLA_FFI_CallFrame* frame) {
  // When it registers a handler, XLA calls it once to ask which version of the interface it was built for.
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata* const metadata = reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata;
    metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    metadata->traits = 0;
    metadata->state_type_id = jaxtrans_call_type;
    return nullptr;
  }
  constexpr XLA_FFI_ExecutionStage instantiation = XLA_FFI_ExecutionStage_INSTANTIATE;
  if (frame->stage == instantiation) {
    const XLA_FFI_Attrs& attrs = frame->attrs;
    auto program = find_program(attribute(attrs, "program")[0]);
    if (!program) return error(frame, XLA_FFI_Error_Code_NOT_FOUND, "this process has not loaded the jaxtrans program");
    Call* const call = new Call{std::move(program), attribute(attrs, "item_bytes"), attribute(attrs, "sizes"),
                                attribute(attrs, "result_rank")[0], size_t(attribute(attrs, "workspace_bytes")[0])};
    XLA_FFI_State_Set_Args args = {
        XLA_FFI_State_Set_Args_STRUCT_SIZE, nullptr, frame->ctx, instantiation, &jaxtrans_call_type, call};
    return frame->api->XLA_FFI_State_Set(&args);
  }
  XLA_FFI_State_Get_Args args = {
      XLA_FFI_State_Get_Args_STRUCT_SIZE, nullptr, frame->ctx, instantiation, &jaxtrans_call_type, nullptr};
  if (XLA_FFI_Error* const failure = frame->api->XLA_FFI_State_Get(&args)) return failure;
  return execute(frame, *static_cast<const Call*>(args.state));
}

}  // extern "C"
