//! The exported functions: each turns its parameters into arguments, calls the implementation, and passes an error to the
//! handler of the first communicator among them.

use crate::calls::{Argument, Call, Type};

pub(crate) fn source(calls: &[Call]) -> String {
    let lacking = calls.iter().filter(|call| call.function.is_none()).flat_map(Call::names);
    let list = lacking.collect::<Vec<_>>().join(" ");
    let functions: String = calls.iter().map(functions_of).collect();
    format!("{functions}const LACKING: &CStr = c{list:?};\n")
}

fn functions_of(call: &Call) -> String {
    let list = |item: fn(usize, &Type) -> String| {
        call.parameters().enumerate().map(|(place, kind)| item(place, kind)).collect::<Vec<_>>().join(", ")
    };
    let (parameters, passed) =
        (list(|place, kind| format!("p{place}: {}", kind.rust)), list(|place, _| format!("p{place}")));
    let signature =
        format!("({parameters}) -> {}", call.result.as_ref().map_or("i32", |result| &result.rust));
    // A profiler may take the place of either exported name, so neither calls the other.
    let inner = format!("{}_body", call.name);
    let export = |name| {
        format!(
            "#[unsafe(no_mangle)] unsafe extern \"C\" fn {name}{signature} {{ unsafe {{ {inner}({passed}) }} }}\n"
        )
    };
    let exports: String = call.names().into_iter().map(export).collect();
    format!("#[inline(never)] unsafe extern \"C\" fn {inner}{signature} {{ {} }}\n{exports}", body(call))
}

fn body(call: &Call) -> String {
    let comm = call.parameters().position(|kind| kind.c == "MPI_Comm");
    let (name, comm) = (&call.name, comm.map_or("COMM_NULL".to_owned(), |place| format!("p{place}")));
    let Some(function) = &call.function else { return format!("lack({name:?}, {comm})") };
    let mut places = 0..;
    let mut parameters = |types: &[Type]| {
        let names: Vec<_> = places.by_ref().take(types.len()).map(|place| format!("p{place}")).collect();
        if let [name] = &names[..] { name.clone() } else { format!("({})", names.join(", ")) }
    };
    let arguments = call.arguments.iter().map(|argument| match argument {
        Argument::Passed(types) if call.result.is_some() => parameters(types),
        Argument::Passed(types) => format!("FromC::from_c({})?", parameters(types)),
        Argument::Form(variant, types) => format!("Form::{variant}(FromC::from_c({})?)", parameters(types)),
        Argument::Fixed(text) => text.clone(),
    });
    let invocation = format!("crate::{function}({})", arguments.collect::<Vec<_>>().join(", "));
    if call.result.is_some() {
        invocation
    } else {
        format!("enter({name:?}, {comm}, || unsafe {{ {invocation} }})")
    }
}
