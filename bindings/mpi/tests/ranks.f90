! Handles, callbacks, attributes and statuses, through MPICH's own wrappers for Fortran.
program ranks
  use mpi
  implicit none
  integer :: error, rank, size, op, key, copy, total(1), status(MPI_STATUS_SIZE), received
  integer(MPI_ADDRESS_KIND) :: value
  logical :: flag
  external :: add, double, check_seven_or_twice
  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  call MPI_Comm_size(MPI_COMM_WORLD, size, error)
  call MPI_Op_create(add, .true., op, error)
  total = rank + 1
  call MPI_Allreduce(MPI_IN_PLACE, total, 1, MPI_INTEGER, op, MPI_COMM_WORLD, error)
  if (total(1) /= size * (size + 1) / 2) error stop 'the sum'
  call MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, value, flag, error)
  if (.not. flag .or. value /= huge(0)) error stop 'the highest tag'
  call MPI_Comm_create_keyval(double, check_seven_or_twice, key, value, error)
  call MPI_Comm_set_attr(MPI_COMM_WORLD, key, 7_MPI_ADDRESS_KIND, error)
  call MPI_Comm_dup(MPI_COMM_WORLD, copy, error)
  call MPI_Comm_get_attr(copy, key, value, flag, error)
  if (.not. flag .or. value /= 14) error stop 'the attribute'
  call MPI_Sendrecv_replace(total, 1, MPI_INTEGER, rank, 3, MPI_ANY_SOURCE, MPI_ANY_TAG, copy, status, error)
  call MPI_Get_count(status, MPI_INTEGER, received, error)
  if (received /= 1 .or. status(MPI_TAG) /= 3) error stop 'the status'
  call make_unweighted_graph()
  call MPI_Finalize(error)
  if (rank == 0) print '(a)', 'Fortran passed'
end program

subroutine add(left, right, count, type)
  integer :: count, type, left(count), right(count)
  right = left + right
end subroutine

subroutine double(comm, key, state, old, new, flag, error)
  integer :: comm, key, error
  integer(8) :: state, old, new
  logical :: flag
  new = 2 * old
  flag = .true.
  error = 0
end subroutine

subroutine check_seven_or_twice(comm, key, value, state, error)
  integer :: comm, key, error
  integer(8) :: value, state
  if (value /= 7 .and. value /= 14) error stop 'the deleted attribute'
  error = 0
end subroutine

subroutine make_unweighted_graph()
  use mpi_f08
  type(MPI_Comm) :: graph
  integer :: sources, dests
  logical :: is_weighted
  call MPI_Dist_graph_create_adjacent(MPI_COMM_SELF, 1, [0], MPI_UNWEIGHTED, 1, [0], MPI_UNWEIGHTED, MPI_INFO_NULL, .false., graph)
  call MPI_Dist_graph_neighbors_count(graph, sources, dests, is_weighted)
  if (is_weighted) error stop 'the weights'
end subroutine

! It is never called, and `ringway mpi --check` must find it.
subroutine fence(window)
  integer :: window, error
  call MPI_Win_fence(0, window, error)
end subroutine
