"""Every private PyTorch name that plait uses, and every difference between PyTorch's versions.

No module outside this package may use a private name. They write `_torch.name`, whichever file
here defines it. Only `frames` is imported by its own name, because importing it loads Dynamo.
"""

# ruff: noqa: F401

from plait._torch.autograd import (
    ModuleHookFunction,
    backward_pass_number,
    forward_mode,
    has_dual_level,
    is_cpp_function_node,
    is_custom_op_function,
    is_error_node,
    is_explicit_detach,
    is_forward_mode_enabled,
    is_multithreaded_backward,
    next_node_number,
    node_number,
    set_multithreaded_backward,
    suspend_saved_tensor_hooks,
    tensor_hooks,
)
from plait._torch.containers import (
    broadcast_over_tree,
    buffer_table,
    flatten_tree,
    is_batch_norm,
    parameter_table,
    pytree_node_type,
    pytree_nodes,
    register_pytree_node,
    share_state,
)
from plait._torch.control_flow import fx_cond, fx_while_loop, intercept_control_flow
from plait._torch.distributed import (
    ddp_post_forward,
    ddp_pre_forward,
    message_device,
    process_group,
)
from plait._torch.dynamo import dynamo_pause, hidden_from_dynamo, never_compiled
from plait._torch.errors import (
    is_forbidden_write_error,
    is_missing_data_error,
    is_numpy_conversion_error,
    is_unused_input_error,
    is_value_dependent_error,
    with_quoted_causes,
)
from plait._torch.functions import direct_apply, intercept_apply
from plait._torch.fx import (
    are_values_hidden,
    compile_with_inductor,
    is_making_fx,
    switch_export_modes,
    trace_to_fx,
    without_mutation,
)
from plait._torch.modes import (
    DispatchMode,
    autocast_off,
    dispatch_mode_count,
    dispatch_modes,
    function_mode_count,
    function_modes,
    is_any_autocast_enabled,
    is_inside_torch_transform,
    no_dispatch,
    pop_dispatch_mode,
    pop_function_mode,
    pristine_dispatcher,
    push_dispatch_mode,
    push_function_mode,
    restore_thread_state,
    thread_state,
    without_torch_function,
)
from plait._torch.operators import (
    OpOverload,
    OpOverloadPacket,
    aten_operator,
    call_composite,
    call_explicit_composite,
    check_linalg_info,
    copy_of_script,
    decompositions,
    extension_file,
    has_kernel,
    is_composite,
    operator_name,
    pad_packed_sequence,
    python_rules_of,
    safe_softmax,
    schema_of,
)
from plait._torch.tape import alias_with_node, saved_tensors
from plait._torch.tensors import (
    base_of,
    coordinates,
    empty_on_cpu,
    forbid_data_pointer,
    has_other_users,
    is_view,
    likeness_test,
    make_wrapper_subclass,
    no_torch_function,
    overwrite_metadata,
    set_conjugate_bit,
    set_negative_bit,
    share_storage,
    storage_id,
    swap_implementations,
    version_of,
    write_untracked,
)
from plait._torch.versions import ABSENT_OPERATORS, CLAMP_PASSES_DERIVATIVE_AT_BOUND
