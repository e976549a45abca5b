/* Ringway's MPI library. This file is generated from its table of calls and constants.
 *
 * It declares all of MPI 5.0. `ringway mpi --check PROGRAM` lists the calls of a program that the library lacks. */
#ifndef RINGWAY_MPI_H
#define RINGWAY_MPI_H
#include <stdint.h>
#ifdef __cplusplus
extern "C" {
#endif

@HANDLES@

@ABI@

typedef void MPI_User_function(void *, void *, int *, MPI_Datatype *);
typedef void MPI_User_function_c(void *, void *, MPI_Count *, MPI_Datatype *);
typedef int MPI_Grequest_query_function(void *, MPI_Status *);
typedef int MPI_Grequest_free_function(void *);
typedef int MPI_Grequest_cancel_function(void *, int);
typedef int MPI_Datarep_extent_function(MPI_Datatype, MPI_Aint *, void *);
typedef int MPI_Datarep_conversion_function(void *, MPI_Datatype, int, void *, MPI_Offset, void *);
typedef int MPI_Datarep_conversion_function_c(void *, MPI_Datatype, MPI_Count, void *, MPI_Offset, void *);
#define MPI_CONVERSION_FN_NULL ((MPI_Datarep_conversion_function *)0)
#define MPI_CONVERSION_FN_NULL_C ((MPI_Datarep_conversion_function_c *)0)

#define RINGWAY_ERRHANDLER(kind) \
    typedef void MPI_##kind##_errhandler_function(MPI_##kind *, int *, ...); \
    typedef MPI_##kind##_errhandler_function MPI_##kind##_errhandler_fn
RINGWAY_ERRHANDLER(Comm);
RINGWAY_ERRHANDLER(File);
RINGWAY_ERRHANDLER(Session);
RINGWAY_ERRHANDLER(Win);
#undef RINGWAY_ERRHANDLER

#define RINGWAY_ATTRIBUTES(copy, remove, handle) \
    typedef int copy(handle, int, void *, void *, void *, int *); \
    typedef int remove(handle, int, void *, void *)
RINGWAY_ATTRIBUTES(MPI_Copy_function, MPI_Delete_function, MPI_Comm);
RINGWAY_ATTRIBUTES(MPI_Comm_copy_attr_function, MPI_Comm_delete_attr_function, MPI_Comm);
RINGWAY_ATTRIBUTES(MPI_Type_copy_attr_function, MPI_Type_delete_attr_function, MPI_Datatype);
RINGWAY_ATTRIBUTES(MPI_Win_copy_attr_function, MPI_Win_delete_attr_function, MPI_Win);
#undef RINGWAY_ATTRIBUTES
#define MPI_NULL_COPY_FN ((MPI_Copy_function *)0)
#define MPI_NULL_DELETE_FN ((MPI_Delete_function *)0)
#define MPI_COMM_NULL_COPY_FN ((MPI_Comm_copy_attr_function *)0)
#define MPI_COMM_NULL_DELETE_FN ((MPI_Comm_delete_attr_function *)0)
#define MPI_TYPE_NULL_COPY_FN ((MPI_Type_copy_attr_function *)0)
#define MPI_TYPE_NULL_DELETE_FN ((MPI_Type_delete_attr_function *)0)
#define MPI_WIN_NULL_COPY_FN ((MPI_Win_copy_attr_function *)0)
#define MPI_WIN_NULL_DELETE_FN ((MPI_Win_delete_attr_function *)0)
#define MPI_COMM_DUP_FN ((MPI_Comm_copy_attr_function *)MPI_DUP_FN)
#define MPI_TYPE_DUP_FN ((MPI_Type_copy_attr_function *)MPI_DUP_FN)
#define MPI_WIN_DUP_FN ((MPI_Win_copy_attr_function *)MPI_DUP_FN)

typedef struct MPI_T_enum_t *MPI_T_enum;
typedef struct MPI_T_cvar_handle_t *MPI_T_cvar_handle;
typedef struct MPI_T_pvar_handle_t *MPI_T_pvar_handle;
typedef struct MPI_T_pvar_session_t *MPI_T_pvar_session;
typedef struct MPI_T_event_registration_t *MPI_T_event_registration;
typedef struct MPI_T_event_instance_t *MPI_T_event_instance;
typedef int MPI_T_cb_safety;
typedef int MPI_T_source_order;
typedef void MPI_T_event_cb_function(MPI_T_event_instance, MPI_T_event_registration, MPI_T_cb_safety, void *);
typedef void MPI_T_event_free_cb_function(MPI_T_event_registration, MPI_T_cb_safety, void *);
typedef void MPI_T_event_dropped_cb_function(MPI_Count, MPI_T_event_registration, int, MPI_T_cb_safety, void *);

@CONSTANTS@

@CALLS@

#ifdef __cplusplus
}
#endif
#endif
