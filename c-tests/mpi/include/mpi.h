/* The part of the MPICH ABI that verify.c uses. Intel MPI has that ABI, but its wheel has no header. */
#pragma once

typedef int MPI_Comm, MPI_Datatype, MPI_Info, MPI_Op, MPI_Request, MPI_Win;
typedef long MPI_Aint;
typedef struct {
    int count[2], MPI_SOURCE, MPI_TAG, MPI_ERROR;
} MPI_Status;

#define MPI_COMM_WORLD 0x44000000
#define MPI_BYTE 0x4c00010d
#define MPI_INT 0x4c000405
#define MPI_UNSIGNED 0x4c000406
#define MPI_SUM 0x58000003
#define MPI_INFO_NULL 0x1c000000
#define MPI_LOCK_EXCLUSIVE 234
#define MPI_STATUS_IGNORE ((MPI_Status *)1)
#define MPI_STATUSES_IGNORE ((MPI_Status *)1)
#define MPI_ANY_TAG (-1)

int MPI_Init(int *argc, char ***argv);
int MPI_Finalize(void);
int MPI_Abort(MPI_Comm, int status);
int MPI_Comm_rank(MPI_Comm, int *rank);
int MPI_Comm_size(MPI_Comm, int *size);

int MPI_Isend(const void *, int count, MPI_Datatype, int to, int tag, MPI_Comm, MPI_Request *);
int MPI_Recv(void *, int count, MPI_Datatype, int from, int tag, MPI_Comm, MPI_Status *);
int MPI_Sendrecv(const void *, int send_count, MPI_Datatype, int to, int send_tag, void *, int receive_count,
                 MPI_Datatype, int from, int receive_tag, MPI_Comm, MPI_Status *);
int MPI_Waitall(int count, MPI_Request *, MPI_Status *);
int MPI_Get_count(const MPI_Status *, MPI_Datatype, int *count);

int MPI_Barrier(MPI_Comm);
int MPI_Bcast(void *, int count, MPI_Datatype, int root, MPI_Comm);
int MPI_Allreduce(const void *, void *, int count, MPI_Datatype, MPI_Op, MPI_Comm);
int MPI_Allgather(const void *, int send_count, MPI_Datatype, void *, int receive_count, MPI_Datatype, MPI_Comm);
int MPI_Alltoall(const void *, int send_count, MPI_Datatype, void *, int receive_count, MPI_Datatype, MPI_Comm);

int MPI_Win_create(void *, MPI_Aint size, int unit, MPI_Info, MPI_Comm, MPI_Win *);
int MPI_Win_free(MPI_Win *);
int MPI_Win_fence(int assertion, MPI_Win);
int MPI_Win_lock(int type, int rank, int assertion, MPI_Win);
int MPI_Win_unlock(int rank, MPI_Win);
int MPI_Put(const void *, int count, MPI_Datatype, int rank, MPI_Aint offset, int target_count, MPI_Datatype, MPI_Win);
int MPI_Get(void *, int count, MPI_Datatype, int rank, MPI_Aint offset, int target_count, MPI_Datatype, MPI_Win);
int MPI_Accumulate(const void *, int count, MPI_Datatype, int rank, MPI_Aint offset, int target_count, MPI_Datatype,
                   MPI_Op, MPI_Win);
