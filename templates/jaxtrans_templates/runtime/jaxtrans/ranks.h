// Calls of MPI's C interface on typed arrays. Each array comes with its number of elements.
#ifndef JAXTRANS_RANKS_H
#define JAXTRANS_RANKS_H

#include <limits.h>
#include <mpi.h>
#include <stdio.h>

#include <initializer_list>

#include "jaxtrans/kernel.h"

namespace jt::mpi {

// Reports a failure and ends all ranks, since the others would wait for this one forever.
inline void end_job(const char* reason) {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  fprintf(stderr, "rank %d failed: %s\n", rank, reason);
  fflush(nullptr);
  // For mpiexec to pass the report on.
  for (const double end = MPI_Wtime() + 0.2; MPI_Wtime() < end;) continue;
  MPI_Abort(MPI_COMM_WORLD, 1);
}

// Whether MPI is running, `comm` has this size and, unless `rank` is negative, this process has that rank in it.
inline bool is_rank(MPI_Comm comm, int size, int rank = -1) {
  int has_started = 0, own_size = 0, own_rank = 0;
  MPI_Initialized(&has_started);
  if (!has_started || comm == MPI_COMM_NULL) return false;
  MPI_Comm_size(comm, &own_size);
  MPI_Comm_rank(comm, &own_rank);
  return own_size == size && (rank < 0 || own_rank == rank);
}

// Errors come back as codes where the communicator asks for that, as mpi4py's do.
inline void check(int code) {
  if (code == MPI_SUCCESS) return;
  char reason[MPI_MAX_ERROR_STRING];
  int length = 0;
  MPI_Error_string(code, reason, &length);
  end_job(reason);
}

inline int count(Index elements) {
  if (elements > INT_MAX) end_job("an array has more elements than one call of MPI can take");
  return int(elements);
}

// -1 stands for no rank, and -2 for any.
inline int peer(int rank) { return rank == -1 ? MPI_PROC_NULL : rank == -2 ? MPI_ANY_SOURCE : rank; }

inline MPI_Datatype type_of(const bool*) { return MPI_C_BOOL; }
inline MPI_Datatype type_of(const int8_t*) { return MPI_INT8_T; }
inline MPI_Datatype type_of(const int16_t*) { return MPI_INT16_T; }
inline MPI_Datatype type_of(const int32_t*) { return MPI_INT32_T; }
inline MPI_Datatype type_of(const int64_t*) { return MPI_INT64_T; }
inline MPI_Datatype type_of(const uint8_t*) { return MPI_UINT8_T; }
inline MPI_Datatype type_of(const uint16_t*) { return MPI_UINT16_T; }
inline MPI_Datatype type_of(const uint32_t*) { return MPI_UINT32_T; }
inline MPI_Datatype type_of(const uint64_t*) { return MPI_UINT64_T; }
inline MPI_Datatype type_of(const float*) { return MPI_FLOAT; }
inline MPI_Datatype type_of(const double*) { return MPI_DOUBLE; }

template <template <class> class Complex, class T>
MPI_Datatype type_of(const Complex<T>*) {
  return sizeof(T) == sizeof(float) ? MPI_C_FLOAT_COMPLEX : MPI_C_DOUBLE_COMPLEX;
}

// A communicator of those ranks only that share a group with this one.
class Group {
 public:
  Group(MPI_Comm comm, std::initializer_list<std::initializer_list<int>> groups) {
    int own = 0;
    MPI_Comm_rank(comm, &own);
    for (const auto& group : groups) {
      for (const int member : group) {
        if (member == own) create(comm, group);
      }
    }
  }
  Group(const Group&) = delete;
  ~Group() { MPI_Comm_free(&part_); }

  operator MPI_Comm() const { return part_; }

 private:
  void create(MPI_Comm comm, std::initializer_list<int> group) {
    MPI_Group everyone, members;
    check(MPI_Comm_group(comm, &everyone));
    check(MPI_Group_incl(everyone, int(group.size()), group.begin(), &members));
    check(MPI_Comm_create_group(comm, members, 0, &part_));
    MPI_Group_free(&members);
    MPI_Group_free(&everyone);
  }

  MPI_Comm part_ = MPI_COMM_NULL;
};

inline void rank(MPI_Comm comm, int32_t* own, Index) {
  int number = 0;
  MPI_Comm_rank(comm, &number);
  *own = number;
}

// An empty array may share its address with another, which MPI forbids.
template <class T>
T* unless_empty(T* array, Index n) {
  return n ? array : nullptr;
}

template <class T>
void allreduce(MPI_Comm comm, const T* x, Index n, T* result, Index, MPI_Op op) {
  if (n) check(MPI_Allreduce(x, result, count(n), type_of(x), op, comm));
}

template <class T>
void reduce(MPI_Comm comm, const T* x, Index n, T* result, Index m, MPI_Op op, int root) {
  if (n) check(MPI_Reduce(x, unless_empty(result, m), count(n), type_of(x), op, root, comm));
}

template <class T>
void reduce_scatter(MPI_Comm comm, const T* rows, Index, T* result, Index n, MPI_Op op) {
  if (n) check(MPI_Reduce_scatter_block(rows, result, count(n), type_of(rows), op, comm));
}

template <class T>
void scan(MPI_Comm comm, const T* x, Index n, T* result, Index, MPI_Op op) {
  if (n) check(MPI_Scan(x, result, count(n), type_of(x), op, comm));
}

template <class T>
void allgather(MPI_Comm comm, const T* x, Index n, T* rows, Index) {
  if (n) check(MPI_Allgather(x, count(n), type_of(x), rows, count(n), type_of(x), comm));
}

template <class T>
void gather(MPI_Comm comm, const T* x, Index n, T* rows, Index m, int root) {
  if (n) check(MPI_Gather(x, count(n), type_of(x), unless_empty(rows, m), count(n), type_of(x), root, comm));
}

template <class T>
void scatter(MPI_Comm comm, const T* rows, Index, T* result, Index n, int root) {
  if (n) check(MPI_Scatter(rows, count(n), type_of(rows), result, count(n), type_of(rows), root, comm));
}

template <class T>
void alltoall(MPI_Comm comm, const T* rows, Index n, T* result, Index) {
  int size = 0;
  MPI_Comm_size(comm, &size);
  if (n) check(MPI_Alltoall(rows, count(n / size), type_of(rows), result, count(n / size), type_of(rows), comm));
}

template <class T>
void bcast(MPI_Comm comm, const T* x, Index n, T* result, Index, int root) {
  copy(result, x, n);
  if (n) check(MPI_Bcast(result, count(n), type_of(x), root, comm));
}

template <class T>
void send(MPI_Comm comm, const T* x, Index n, int target, int tag) {
  check(MPI_Send(x, count(n), type_of(x), peer(target), tag, comm));
}

// What a message leaves unfilled is zero.
template <class T>
void recv(MPI_Comm comm, T* result, Index n, int source, int tag = MPI_ANY_TAG) {
  for (Index i = 0; i < n; ++i) result[i] = T();
  check(MPI_Recv(result, count(n), type_of(result), peer(source), tag, comm, MPI_STATUS_IGNORE));
}

template <class T, class U>
void sendrecv(MPI_Comm comm, const T* x, Index n, U* result, Index m, int target, int source, int send_tag,
              int receive_tag = MPI_ANY_TAG) {
  for (Index i = 0; i < m; ++i) result[i] = U();
  check(MPI_Sendrecv(unless_empty(x, n), count(n), type_of(x), peer(target), send_tag, unless_empty(result, m),
                     count(m), type_of(result), peer(source), receive_tag, comm, MPI_STATUS_IGNORE));
}

inline void barrier(MPI_Comm comm) { check(MPI_Barrier(comm)); }

}  // namespace jt::mpi

#endif  // JAXTRANS_RANKS_H
