//! The rows of `calls.txt`, each expanded into its forms.

use crate::{Abi, full_name, rows};

/// The table's word for each kind of handle, and C's.
pub(crate) const HANDLES: [(&str, &str); 11] = [
    ("comm", "MPI_Comm"),
    ("errhandler", "MPI_Errhandler"),
    ("file", "MPI_File"),
    ("group", "MPI_Group"),
    ("info", "MPI_Info"),
    ("message", "MPI_Message"),
    ("op", "MPI_Op"),
    ("request", "MPI_Request"),
    ("session", "MPI_Session"),
    ("type", "MPI_Datatype"),
    ("win", "MPI_Win"),
];

/// One exported function.
pub(crate) struct Call {
    pub(crate) name: String,
    pub(crate) arguments: Vec<Argument>,
    /// The path of the function that it calls, unless the library lacks it.
    pub(crate) function: Option<String>,
    /// `None` stands for an error code.
    pub(crate) result: Option<Type>,
    pub(crate) is_private: bool,
    pub(crate) is_variadic: bool,
}

/// One argument of that function.
pub(crate) enum Argument {
    /// It is made from these parameters.
    Passed(Vec<Type>),
    /// The same, and this variant of `Form` then holds it.
    Form(&'static str, Vec<Type>),
    Fixed(String),
}

pub(crate) struct Type {
    pub(crate) c: String,
    pub(crate) rust: String,
}

#[derive(Clone, Copy, PartialEq)]
enum Form {
    Only,
    Blocking,
    Nonblocking,
    Persistent,
}

/// A row, cut into its parts.
struct Row {
    section: &'static str,
    name: &'static str,
    words: Vec<&'static str>,
    function: Option<&'static str>,
    result: Option<&'static str>,
    flags: Vec<&'static str>,
}

pub(crate) fn all(abi: Abi) -> Vec<Call> {
    let mut calls = Vec::new();
    for row in rows(include_str!("../calls.txt")).map(|(section, line)| Row::new(section, line)) {
        if abi != Abi::Mpich && (row.has("mpich") || row.has("private")) {
            continue;
        }
        let forms: &[Form] = if row.has("forms") {
            &[Form::Blocking, Form::Nonblocking, Form::Persistent]
        } else {
            &[Form::Only]
        };
        for &form in forms {
            let [small, large] = [false, true].map(|is_large| row.call(form, is_large));
            let differs = small.parameters().zip(large.parameters()).any(|(small, large)| small.c != large.c);
            calls.extend([small].into_iter().chain(differs.then_some(large)));
        }
    }
    calls
}

impl Call {
    pub(crate) fn parameters(&self) -> impl Iterator<Item = &Type> {
        self.arguments.iter().flat_map(|argument| match argument {
            Argument::Passed(types) | Argument::Form(_, types) => &types[..],
            Argument::Fixed(_) => &[],
        })
    }

    /// Its own name, and the one that profilers pass it on to.
    pub(crate) fn names(&self) -> Vec<String> {
        let has_second = self.name.starts_with("MPI_") || self.name.starts_with("MPIX_");
        [self.name.clone()].into_iter().chain(has_second.then(|| format!("P{}", self.name))).collect()
    }
}

impl Row {
    fn new(section: &'static str, line: &'static str) -> Row {
        let cut =
            |text: &'static str, mark| text.split_once(mark).map_or((text, None), |(a, b)| (a, Some(b)));
        let (line, flags) = cut(line, " @");
        let (line, result) = cut(line, " -> ");
        let (line, function) = cut(line, " = ");
        let (name, mut rest) = cut(line, " ");
        let mut words = Vec::new();
        while let Some(text) = rest {
            let end =
                if text.starts_with('{') { text.find('}').map(|brace| brace + 1) } else { text.find(' ') };
            words.push(&text[..end.unwrap_or(text.len())]);
            rest = end.and_then(|end| text.get(end + 1..));
        }
        Row {
            section,
            name,
            words,
            function,
            result,
            flags: flags.into_iter().flat_map(|all| all.split(" @")).collect(),
        }
    }

    fn has(&self, flag: &str) -> bool {
        self.flags.contains(&flag)
    }

    fn call(&self, form: Form, is_large: bool) -> Call {
        let types = |words: &str| words.split(' ').map(|word| Type::new(word, is_large)).collect();
        let argument = |word: &str| match (word, buffer_words(word)) {
            ("large", _) => Argument::Fixed(is_large.to_string()),
            (_, Some(words)) => Argument::Passed(types(&words)),
            _ => Argument::Passed(vec![Type::new(word, is_large)]),
        };
        let mut arguments: Vec<_> =
            self.words.iter().filter(|&&word| word != "...").map(|word| argument(word)).collect();
        let lower_case = self.name.to_lowercase();
        let function = self.function.unwrap_or(&lower_case);
        let with_arguments = function.strip_suffix(')').and_then(|call| call.split_once('('));
        let (function, fixed) = with_arguments.map_or((function, None), |(name, fixed)| (name, Some(fixed)));
        arguments.extend(fixed.map(|fixed| Argument::Fixed(fixed.to_owned())));
        let (name, last) = match form {
            Form::Only => (self.name.to_owned(), None),
            Form::Blocking => (self.name.to_owned(), Some(Argument::Fixed("Form::Blocking".into()))),
            Form::Nonblocking => {
                (format!("I{lower_case}"), Some(Argument::Form("Nonblocking", types("request*"))))
            }
            Form::Persistent => {
                (format!("{}_init", self.name), Some(Argument::Form("Persistent", types("info request*"))))
            }
        };
        arguments.extend(last);
        Call {
            name: full_name(&name) + if is_large { "_c" } else { "" },
            arguments,
            function: (self.section != "lacking").then(|| format!("{}::{function}", self.section)),
            result: self.result.map(|word| Type::new(word, is_large)),
            is_private: self.has("private"),
            is_variadic: self.words.contains(&"..."),
        }
    }
}

impl Type {
    fn new(word: &str, is_large: bool) -> Type {
        if let Some(text) = word.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')) {
            return Type { c: text.to_owned(), rust: "*mut c_void".to_owned() };
        }
        let base = word.trim_end_matches(['*', '[', ']']);
        let (c, rust) = match (base, is_large) {
            ("int", _) | ("count" | "displ", false) => ("int", "i32"),
            ("aint", _) | ("displ", true) | ("size", false) => ("MPI_Aint", "i64"),
            ("xcount", _) | ("count" | "size", true) => ("MPI_Count", "i64"),
            ("offset", _) => ("MPI_Offset", "i64"),
            ("double", _) => ("double", "f64"),
            ("char", _) => ("char", "c_char"),
            ("void", _) => ("void", "c_void"),
            ("status", _) => ("MPI_Status", "Status"),
            // In both ABIs it is a pointer.
            ("file", _) => ("MPI_File", "usize"),
            _ => (
                HANDLES.iter().find(|(name, _)| *name == base).unwrap_or_else(|| panic!("no type: {word}")).1,
                "Handle",
            ),
        };
        match &word[base.len()..] {
            "" => Type { c: c.to_owned(), rust: rust.to_owned() },
            "*" => Type { c: format!("{c} *"), rust: format!("*mut {rust}") },
            _ => Type { c: format!("const {c} *"), rust: format!("*const {rust}") },
        }
    }
}

/// What a word for a buffer stands for.
fn buffer_words(word: &str) -> Option<String> {
    let (direction, kind) = word.split_at_checked(4)?;
    let address = [("from", "void[]"), ("into", "void*")].into_iter().find(|&(name, _)| name == direction)?.1;
    let rest = match kind {
        "" => "count type",
        "v" => "count[] displ[] type",
        "w" => "count[] displ[] type[]",
        "a" => "count[] aint[] type[]",
        _ => return None,
    };
    Some(format!("{address} {rest}"))
}
