// One invocation per item: elementwise chains, copies, and small windows written out in full.
{% include "prelude.wgsl" %}
{% from "extent.wgsl" import define, spread %}
{{ define("item", items) -}}
{# #}

fn finish(item: u32) {
    {{ finish | join("\n    ") }}
}

@compute @workgroup_size({{ workgroup_size }})
fn main({{ group }}, @builtin(local_invocation_index) thread: u32) {
    let item = workgroup_number(group) * {{ workgroup_size }}u + thread;
    if item < {{ items.count }} {
        finish({{ spread("item", items, "item") }});
    }
}
