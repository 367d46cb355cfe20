/* An MPI program that checks every byte it receives. Any MPI-2 library can run it, on two ranks or more.
 *
 *   verify
 *   verify stream FILE    first exchanges large messages until rank 0 finds FILE
 *   verify wait FILE      sends nothing until it has found FILE, and then runs only the collectives
 *   verify small FILE     the same, but sends each rank a small message before it waits
 *
 * Each rank prints the DAT libraries that it has loaded and, after MPI_Finalize, "rank N verified".
 * No MPI call's result is checked, because the default error handler aborts the job. */
#include <link.h>
#include <malloc.h>
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define LENGTH(array) (sizeof(array) / sizeof *(array))
enum { KIB = 1 << 10, MIB = 1 << 20, GUARD = 64, UNWRITTEN = 0xa5 };

static int rank, ranks, left, right;
static const char *stage = "start";
/* All ranks advance this together, so that no transfer has the data of an earlier one. */
static uint64_t transfer;

static void require(int condition, const char *complaint, size_t number)
{
    if (condition)
        return;
    printf("rank %d, %s, transfer %lu: %s %zu\n", rank, stage, (unsigned long)transfer, complaint, number);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

/* Each word depends on the transfer, the origin and its own offset, so misplaced data is noticed. */
static uint64_t word_at(size_t offset, int origin)
{
    uint64_t word = ((transfer << 40) + ((uint64_t)origin << 26) + offset) * 0x9e3779b97f4a7c15;
    return word ^ word >> 32;
}

static void fill(char *data, size_t size, int origin)
{
    size_t at = 0;
    for (; at + 8 <= size; at += 8) {
        uint64_t word = word_at(at, origin);
        memcpy(data + at, &word, 8);
    }
    uint64_t last = word_at(at, origin);
    memcpy(data + at, &last, size - at);
}

static void verify(const char *data, size_t size, int origin)
{
    size_t at = 0;
    for (; at + 8 <= size; at += 8) {
        uint64_t word;
        memcpy(&word, data + at, 8);
        if (word != word_at(at, origin))
            break;
    }
    uint64_t last = word_at(at, origin);
    require(size - at < 8 && !memcmp(data + at, &last, size - at), "wrong data at offset", at);
}

/* A buffer with GUARD bytes after it, which release() checks. */
static char *allocate(size_t size)
{
    char *data = malloc(size + GUARD);
    require(data != NULL, "no memory for", size);
    return memset(data, UNWRITTEN, size + GUARD);
}

static void release(char *data, size_t size)
{
    for (size_t at = size; at < size + GUARD; at++)
        require(data[at] == (char)UNWRITTEN, "a write past the end, at offset", at);
    free(data);
}

/* Sends to the next rank while it receives from the one before. */
static void pass_on(char *out, char *in, int size)
{
    MPI_Status status;
    int count;
    transfer++;
    fill(out, size, rank);
    MPI_Sendrecv(out, size, MPI_BYTE, right, 0, in, size, MPI_BYTE, left, 0, MPI_COMM_WORLD, &status);
    MPI_Get_count(&status, MPI_BYTE, &count);
    require(count == size, "a wrong length,", count);
    verify(in, size, left);
}

static void pass_on_in_new_buffers(int size, int misalignment)
{
    char *out = allocate(size + misalignment), *in = allocate(size + misalignment);
    pass_on(out + misalignment, in + misalignment, size);
    release(out, size + misalignment);
    release(in, size + misalignment);
}

/* MPI libraries change protocol at powers of two, so the sizes lie on both sides of each. */
static void messages(void)
{
    for (int size = 1; size <= 256 * KIB; size *= 2)
        for (int step = -1; step <= 1; step++)
            pass_on_in_new_buffers(size + step, step ? 3 : 0);
    pass_on_in_new_buffers(MIB + 1, 3);
    pass_on_in_new_buffers(16 * MIB, 0);
}

/* More messages than the library has buffers for, all sent before any is asked for, arrive in order. */
static void burst(void)
{
    enum { COUNT = 200, STEP = 41, ROOM = COUNT * STEP };
    MPI_Request requests[COUNT];
    char *out = allocate(COUNT * ROOM), *in = allocate(ROOM);
    uint64_t first = transfer;
    for (int i = 0; i < COUNT; i++) {
        transfer++;
        fill(out + i * ROOM, i * STEP, rank);
        MPI_Isend(out + i * ROOM, i * STEP, MPI_BYTE, right, i, MPI_COMM_WORLD, &requests[i]);
    }
    transfer = first;
    for (int i = 0; i < COUNT; i++) {
        MPI_Status status;
        transfer++;
        MPI_Recv(in, ROOM, MPI_BYTE, left, MPI_ANY_TAG, MPI_COMM_WORLD, &status);
        require(status.MPI_TAG == i, "out of order: message", status.MPI_TAG);
        verify(in, i * STEP, left);
    }
    MPI_Waitall(COUNT, requests, MPI_STATUSES_IGNORE);
    release(out, COUNT * ROOM);
    release(in, ROOM);
}

static void fill_terms(char *data, int count)
{
    transfer++;
    for (int i = 0; i < count; i++)
        ((unsigned *)data)[i] = word_at(i, rank);
}

static void verify_sums(const char *data, int count)
{
    for (int i = 0; i < count; i++) {
        unsigned sum = 0;
        for (int origin = 0; origin < ranks; origin++)
            sum += word_at(i, origin);
        require(((const unsigned *)data)[i] == sum, "a wrong sum at index", i);
    }
}

static void collectives(void)
{
    static const int totals[] = {256, 40 * KIB, MIB};
    for (size_t i = 0; i < LENGTH(totals); i++) {
        int each = totals[i] / ranks, total = each * ranks, root = i % ranks, terms = total / sizeof(unsigned);
        char *out = allocate(total), *in = allocate(total);

        transfer++;
        if (rank == root)
            fill(in, total, root);
        MPI_Bcast(in, total, MPI_BYTE, root, MPI_COMM_WORLD);
        verify(in, total, root);

        transfer++;
        fill(out, each, rank);
        MPI_Allgather(out, each, MPI_BYTE, in, each, MPI_BYTE, MPI_COMM_WORLD);
        for (int peer = 0; peer < ranks; peer++)
            verify(in + peer * each, each, peer);

        transfer++;
        for (int peer = 0; peer < ranks; peer++)
            fill(out + peer * each, each, rank * ranks + peer);
        MPI_Alltoall(out, each, MPI_BYTE, in, each, MPI_BYTE, MPI_COMM_WORLD);
        for (int peer = 0; peer < ranks; peer++)
            verify(in + peer * each, each, peer * ranks + rank);

        fill_terms(out, terms);
        MPI_Allreduce(out, in, terms, MPI_UNSIGNED, MPI_SUM, MPI_COMM_WORLD);
        verify_sums(in, terms);

        release(out, total);
        release(in, total);
    }
}

static void one_sided(void)
{
    static const int sizes[] = {8, 20 * KIB + 4, MIB};
    for (size_t i = 0; i < LENGTH(sizes); i++) {
        int size = sizes[i], terms = size / sizeof(unsigned);
        char *exposed = allocate(size), *local = allocate(size);
        MPI_Win window;
        MPI_Win_create(exposed, size, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);

        transfer++;
        fill(local, size, rank);
        MPI_Win_fence(0, window);
        MPI_Put(local, size, MPI_BYTE, right, 0, size, MPI_BYTE, window);
        MPI_Win_fence(0, window);
        verify(exposed, size, left);

        transfer++;
        fill(exposed, size, rank);
        MPI_Win_fence(0, window);
        MPI_Get(local, size, MPI_BYTE, left, 0, size, MPI_BYTE, window);
        MPI_Win_fence(0, window);
        verify(local, size, left);

        /* Under passive-target locks, every rank adds to rank 0's window and then reads the sums. */
        memset(exposed, 0, size);
        fill_terms(local, terms);
        MPI_Win_fence(0, window);
        MPI_Barrier(MPI_COMM_WORLD);
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
        MPI_Accumulate(local, terms, MPI_UNSIGNED, 0, 0, terms, MPI_UNSIGNED, MPI_SUM, window);
        MPI_Win_unlock(0, window);
        MPI_Barrier(MPI_COMM_WORLD);
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
        MPI_Get(local, size, MPI_BYTE, 0, 0, size, MPI_BYTE, window);
        MPI_Win_unlock(0, window);
        verify_sums(local, terms);

        MPI_Win_free(&window);
        release(exposed, size);
        release(local, size);
    }
}

/* New pages appear at addresses that the library has registered. If its registration cache kept
 * the LMR, the adapter would read and write the old pages. */
static void reallocation(void)
{
    enum { SIZE = 512 * KIB, ROUNDS = 4 };
    char *address = NULL;
    for (int round = 0; round < ROUNDS; round++) {
        address = mmap(address, 2 * SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        require(address != MAP_FAILED, "no mapping in round", round);
        pass_on(address, address + SIZE, SIZE);
        munmap(address, 2 * SIZE);
    }
    for (int round = 0; round < ROUNDS; round++) {
        pass_on_in_new_buffers(SIZE, 0);
        /* glibc would otherwise keep the freed pages, and a stale LMR would still work. */
        malloc_trim(0);
    }
}

/* The messages are long enough to be striped, so that every rail is busy when a test cuts one. */
static void stream_until(const char *file)
{
    stage = "stream";
    for (int is_done = 0, round = 1; !is_done; round++) {
        pass_on_in_new_buffers(4 * MIB, 0);
        if (rank == 0) {
            printf("round %d\n", round);
            is_done = access(file, F_OK) == 0;
        }
        MPI_Bcast(&is_done, 1, MPI_INT, 0, MPI_COMM_WORLD);
    }
}

static int print_if_dat(struct dl_phdr_info *object, size_t size, void *unused)
{
    (void)size, (void)unused;
    if (strstr(object->dlpi_name, "/libdat"))
        printf("rank %d loaded %s\n", rank, object->dlpi_name);
    return 0;
}

/* Rank 0 names each stage, so that the output of a job that hangs says where. */
static void run(const char *name, void (*function)(void))
{
    stage = name;
    if (rank == 0)
        printf("stage: %s\n", name);
    function();
}

/* Makes no MPI call until `file` exists. A file with the rank's number added says that it is waiting. */
static void await_file(const char *file)
{
    char name[4096];

    snprintf(name, sizeof name, "%s.%d", file, rank);
    FILE *mark = fopen(name, "w");
    require(mark && fclose(mark) == 0, "cannot make the file for rank", rank);
    while (access(file, F_OK) != 0)
        usleep(100000);
}

static void small_all_to_all(void)
{
    int out[ranks], in[ranks];

    for (int other = 0; other < ranks; other++)
        out[other] = rank * ranks + other;
    MPI_Alltoall(out, 1, MPI_INT, in, 1, MPI_INT, MPI_COMM_WORLD);
    for (int other = 0; other < ranks; other++)
        require(in[other] == other * ranks + rank, "a wrong number from rank", other);
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    /* Whole lines, because the launcher merges the output of all ranks. */
    static char line[BUFSIZ];
    setvbuf(stdout, line, _IOLBF, sizeof line);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    left = (rank + ranks - 1) % ranks;
    right = (rank + 1) % ranks;
    dl_iterate_phdr(print_if_dat, NULL);

    if (argc > 2 && strcmp(argv[1], "stream") != 0) {
        if (strcmp(argv[1], "small") == 0)
            run("small all-to-all", small_all_to_all);
        await_file(argv[2]);
        run("small all-to-all", small_all_to_all);
        run("collectives", collectives);
    } else {
        if (argc > 2)
            stream_until(argv[2]);
        run("messages", messages);
        run("burst", burst);
        run("collectives", collectives);
        run("one-sided", one_sided);
        run("reallocation", reallocation);
    }

    MPI_Finalize();
    printf("rank %d verified\n", rank);
    return 0;
}
