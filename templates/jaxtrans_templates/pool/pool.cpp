// The one pool of threads that all programs in a Python process use.
#undef JAXTRANS_CONNECT_THREADS
#include "jaxtrans/pool.h"

extern "C" bool jaxtrans_run_loop(const jt::threads::Loop* loop) { return jt::threads::runner(loop); }

extern "C" int jaxtrans_thread_count() { return jt::thread_count(); }
