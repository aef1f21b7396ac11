// The whole firmware of a pendulum's controller: no operating system, no heap and no C++ library.
#include <string.h>

#include "controller.h"

// A board's drivers would write the first two from an interrupt, and read the third.
volatile float measured_angle, measured_speed, commanded_torque;

namespace {

alignas(8) unsigned char workspace[1024];

[[noreturn, gnu::noinline]] void control() {
  float plan[10] = {};
  bool is_healthy = controller_workspace_bytes() <= sizeof workspace;
  while (is_healthy) {
    const float state[2] = {measured_angle, measured_speed};
    float torque, next_plan[10];
    is_healthy = controller(plan, state, &torque, next_plan, workspace) == 0;
    commanded_torque = is_healthy ? torque : 0.0f;
    memcpy(plan, next_plan, sizeof plan);
    asm volatile("wfi");
  }
  while (true) asm volatile("wfi");
}

}  // namespace

extern "C" {

extern char stack_top[], data_image[], data_start[], data_end[], bss_start[], bss_end[];

[[noreturn]] void reset() {
  // The floating-point unit is off until the coprocessor access register turns it on.
  auto* const access = reinterpret_cast<volatile uint32_t*>(0xE000ED88);
  *access = *access | (0xFu << 20);
  asm volatile("dsb\nisb" ::: "memory");
  memcpy(data_start, data_image, size_t(data_end - data_start));
  memset(bss_start, 0, size_t(bss_end - bss_start));
  control();
}

[[gnu::section(".vectors"), gnu::used]] const struct {
  void* stack;
  void (*reset)();
} vectors = {stack_top, reset};
}
