"""Every private PyTorch name that plait uses, and every difference between PyTorch's versions.

No module outside this package may use a private name. They write `_torch.name`, whichever file
here defines it. `frames` is imported by its own name, because importing it loads Dynamo, and so
are `subclasses` and `python_state` where a module needs much of them.
"""

# ruff: noqa: F401

from plait._torch.attention import FLEX_ATTENTION, intercept_flex_attention, is_score_mod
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
from plait._torch.control_flow import intercept_control_flow
from plait._torch.cuda_graphs import capture_cuda_graph, is_capturing
from plait._torch.distributed import (
    add_function_hook,
    collective,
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
    is_users_raise,
    is_value_dependent_error,
    needs_fixed_sizes,
    with_quoted_causes,
)
from plait._torch.functions import (
    direct_apply,
    intercept_apply,
    native_apply,
    wrap_backward,
    wrap_recomputation,
)
from plait._torch.fx import (
    are_values_hidden,
    compile_with_inductor,
    is_making_fx,
    switch_export_modes,
    trace_to_fx,
    without_mutation,
)
from plait._torch.generators import generator_id
from plait._torch.modes import (
    DispatchMode,
    autocast_dtypes,
    autocast_off,
    detects_nan,
    dispatch_mode_count,
    dispatch_modes,
    function_mode_count,
    function_modes,
    has_user_function_mode,
    insert_function_mode,
    is_any_autocast_enabled,
    is_inside_torch_transform,
    nan_detection_off,
    no_dispatch,
    pop_dispatch_mode,
    pop_function_mode,
    pristine_dispatcher,
    push_dispatch_mode,
    push_function_mode,
    remove_function_mode,
    restore_thread_state,
    thread_state,
    tool_state,
    user_function_modes_off,
    user_function_modes_on,
    without_torch_function,
)
from plait._torch.modules import (
    LAZY_INITIALISATION,
    child_table,
    hooks_that_set,
    parametrization_cache,
)
from plait._torch.observers import (
    intercept_dispatch_modes,
    intercept_gradient_hooks,
    is_printing_tensor,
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
    symbolic_meta_functions,
)
from plait._torch.patching import call_past_overrides, redirect
from plait._torch.precision import avoids_tf32, is_tf32_suspended
from plait._torch.python_state import (
    current_gpu,
    default_device,
    dict_version,
    is_global_hook_table,
)
from plait._torch.sparse import is_built_from_values, make_twice_differentiable, parts_of
from plait._torch.subclasses import PLAIN_CLASSES, set_attributes
from plait._torch.tape import (
    alias_with_node,
    has_gradient_hooks,
    has_saved_tensor_hooks,
    saved_tensors,
)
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
