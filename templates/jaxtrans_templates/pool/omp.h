// Stands in for OpenMP in programs that were saved in format 2, which ask it for nothing but the number of threads.
inline int omp_get_max_threads() { return JAXTRANS_THREAD_COUNT; }
inline int omp_get_thread_num() { return 0; }
inline int omp_in_parallel() { return 0; }
