// Lets Ctrl-C stop the while loops of a program that Python calls.
#ifndef JAXTRANS_INTERRUPT_H
#define JAXTRANS_INTERRUPT_H

#include <pybind11/pybind11.h>
#include <signal.h>

namespace jt::interrupt {

using Watch = void(volatile int* flag);

// Only the main thread handles signals, so one call at a time uses these.
static volatile int flag;

// `hook` puts a handler that sets the flag in front of the one that is there, or returns false if there is none.
#ifdef _WIN32

static PyOS_sighandler_t previous;

static void on_signal(int number) {
  flag = flag | 1;
  previous(number);
}

static bool hook() {
  previous = PyOS_getsig(SIGINT);
  return previous != SIG_DFL && previous != SIG_IGN && previous != SIG_ERR && PyOS_setsig(SIGINT, on_signal) != SIG_ERR;
}

static void unhook() { PyOS_setsig(SIGINT, previous); }

#else

// Python's own functions would lose a handler's flags and its two further parameters.
static struct sigaction previous;

static void on_signal(int number, siginfo_t* info, void* context) {
  flag = flag | 1;
  if (previous.sa_flags & SA_SIGINFO) previous.sa_sigaction(number, info, context);
  else previous.sa_handler(number);
}

static bool hook() {
  if (sigaction(SIGINT, nullptr, &previous) != 0) return false;
  struct sigaction own = previous;
  own.sa_sigaction = on_signal;
  own.sa_flags |= SA_SIGINFO;
  return previous.sa_handler != SIG_DFL && previous.sa_handler != SIG_IGN && sigaction(SIGINT, &own, nullptr) == 0;
}

static void unhook() { sigaction(SIGINT, &previous, nullptr); }

#endif

static bool is_main_thread() {
  static unsigned long main = 0;
  if (!main) main = pybind11::module_::import("threading").attr("main_thread")().attr("ident").cast<unsigned long>();
  return PyThread_get_thread_ident() == main;
}

static bool raises_keyboard_interrupt() {
  const pybind11::module_ signal = pybind11::module_::import("signal");
  return signal.attr("getsignal")(SIGINT).is(signal.attr("default_int_handler"));
}

// Returns `call()`, without the GIL. If Ctrl-C cuts it short and Python's handler raises nothing, it starts again.
// A call that overwrites its arguments cannot, so it runs to its end unless the handler is sure to raise.
template <class Call>
int run(Watch* watch, const Call& call, bool can_restart) {
  const bool may_stop = is_main_thread() && (can_restart || raises_keyboard_interrupt());
  if (may_stop) flag = 0;
  if (!may_stop || !hook()) {
    const pybind11::gil_scoped_release unlocked;
    return call();
  }
  int status;
  {
    const pybind11::gil_scoped_release unlocked;
    watch(&flag);
    status = call();
    watch(nullptr);
    unhook();
  }
  const bool is_void = flag >= 2;
  if (flag && PyErr_CheckSignals() != 0) throw pybind11::error_already_set();
  return is_void ? run(watch, call, can_restart) : status;
}

}  // namespace jt::interrupt

#endif  // JAXTRANS_INTERRUPT_H
