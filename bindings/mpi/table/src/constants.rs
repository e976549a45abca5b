//! The rows of `constants.txt`.

use crate::calls::HANDLES;
use crate::{Abi, full_name, rows};

pub(crate) struct Constant {
    name: &'static str,
    c_type: &'static str,
    /// `None` if the ABI lacks it.
    value: Option<&'static str>,
    row: usize,
}

pub(crate) fn all(abi: Abi) -> impl Iterator<Item = Constant> {
    rows(include_str!("../constants.txt")).enumerate().map(move |(row, (c_type, line))| {
        let [name, mpich, standard] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            panic!("a constant has a name and two values: {line}")
        };
        let value = Some(if abi == Abi::Mpich { mpich } else { standard }).filter(|&value| value != "-");
        Constant { name, c_type, value, row }
    })
}

impl Constant {
    /// One that the ABI lacks gets a value that no program has, so that the same source compiles for both.
    pub(crate) fn to_rust(&self) -> String {
        let Constant { name, c_type, value, row } = *self;
        let (rust_type, value) = match value {
            _ if c_type == "int" => ("i32", value.map_or((i32::MIN + row as i32).to_string(), str::to_owned)),
            None => ("Handle", format!("Handle::absent({row})")),
            Some(value) if HANDLES.iter().any(|&(_, handle)| handle == c_type) => {
                ("Handle", format!("Handle::new({value})"))
            }
            Some(value) => ("Address", format!("Address::new({value}_isize as usize)")),
        };
        format!("pub(crate) const {name}: {rust_type} = {value};\n")
    }

    pub(crate) fn to_c(&self) -> Option<String> {
        let (name, value) = (full_name(self.name), self.value?);
        Some(match self.c_type {
            "int" if value.starts_with('-') => format!("#define {name} ({value})\n"),
            "int" => format!("#define {name} {value}\n"),
            c_type => format!("#define {name} (({c_type}){value})\n"),
        })
    }
}
