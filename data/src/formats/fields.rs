//! Which of a record's fields are read, and under which names.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;

use flatshard_base::{Error, Result, ensure};
use serde::Serialize;
use serde_json::{Map, Value};

use super::data_file::DataFile;
use super::preference;
use super::prompt::{NAMING_A_PROMPT, PromptRecord};
use super::record::{Record, first_names};

/// What a run reads its records as.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub enum RecordKind {
    /// Text, chats and completions, whose tokens are predicted.
    #[default]
    Text,
    /// A chosen and a rejected reply to one prompt. A sample is both.
    Pairs,
    /// Prompts to generate from.
    Prompts,
}

impl RecordKind {
    fn is_text(&self) -> bool {
        *self == Self::Text
    }

    /// A record has one of these fields.
    pub(crate) fn main_fields(self) -> &'static [&'static str] {
        match self {
            Self::Text => &Record::MAIN_FIELDS,
            Self::Pairs => &["chosen"],
            Self::Prompts => &["prompt", "messages", "instruction"],
        }
    }

    /// Its fields, for messages.
    pub(crate) fn described(self) -> &'static str {
        match self {
            Self::Text => Record::KINDS,
            Self::Pairs => "prompt, chosen and rejected",
            Self::Prompts => "prompt",
        }
    }

    /// How to say which of a table's columns those are.
    pub(crate) fn naming(self) -> &'static str {
        match self {
            Self::Text => {
                "--json-key names the one to train on, or --data-columns instruction=COLUMN output=COLUMN a request and its reply"
            }
            Self::Pairs => "--data-columns instruction=COLUMN chosen=COLUMN rejected=COLUMN names your own",
            Self::Prompts => NAMING_A_PROMPT,
        }
    }

    pub(crate) fn check_format(self, file: &DataFile) -> Result<()> {
        ensure!(
            self.is_text() || !file.format.holds_tokens(),
            "{} holds tokens; give a file of records with {}",
            file.path.display(),
            self.described()
        );
        Ok(())
    }
}

/// What `--json-key` and `--data-columns` say.
#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Fields {
    /// The field with the text or the messages. Without one, a record's fields decide.
    pub text_key: Option<String>,
    /// Each of flatshard's names, with the one that the user's files have for it.
    pub columns: Vec<(String, String)>,
    /// Text is left out, so that its cache keeps the id that checkpoints hold.
    #[serde(skip_serializing_if = "RecordKind::is_text")]
    pub kind: RecordKind,
    /// Those of flatshard's names whose field some record has had. Clones share them.
    #[serde(skip)]
    pub found: Rc<RefCell<BTreeSet<String>>>,
}

impl Fields {
    /// Flatshard's name for a field of the user's. One whose name is given to another field has none.
    pub fn known_name<'a>(&'a self, name: &'a str) -> Option<&'a str> {
        match self.columns.iter().find(|(_, theirs)| theirs == name) {
            Some((ours, _)) => Some(ours),
            None => self.columns.iter().all(|(ours, _)| ours != name).then_some(name),
        }
    }

    pub fn uses(&self, name: &str) -> bool {
        let is_read = |name: &str| name == self.text_key.as_deref().unwrap_or("text") || Record::FIELDS.contains(&name);
        // A record with none of `--data-columns` is read by its own names.
        self.kind == RecordKind::Prompts || is_read(name) || self.known_name(name).is_some_and(is_read)
    }

    /// What tells these choices from any others. Checkpoints hold it.
    pub fn id(&self) -> String {
        let columns = self.columns.iter().map(|(ours, theirs)| format!(" {ours}={theirs}"));
        self.text_key.iter().map(|key| format!(" {key}")).chain(columns).collect()
    }

    /// For a table, whose header may have any letter case.
    pub fn in_lower_case(&self) -> Self {
        let lower = |name: &String| name.trim().to_lowercase();
        let columns = self.columns.iter().map(|(ours, theirs)| (ours.clone(), lower(theirs))).collect();
        Self { text_key: self.text_key.as_ref().map(lower), columns, ..self.clone() }
    }

    /// Reads a JSON object.
    pub fn record(&self, object: Value) -> Result<Record> {
        let Value::Object(fields) = object else { return Err(Error::invalid("a record must be a JSON object")) };
        match self.kind {
            RecordKind::Text => self.text_record(fields),
            RecordKind::Pairs => preference::read(self.renamed(fields)?),
            RecordKind::Prompts => PromptRecord::new(self.renamed(fields.clone())?, fields).map(Record::Prompt),
        }
    }

    /// The fields that have a value, by flatshard's names. A record may lack some of `--data-columns`, as files of
    /// several kinds are mixed.
    fn renamed(&self, fields: Map<String, Value>) -> Result<Map<String, Value>> {
        let (present, absent): (Vec<_>, Vec<_>) =
            self.columns.iter().partition(|(_, theirs)| fields.contains_key(theirs));
        self.found.borrow_mut().extend(present.iter().map(|(ours, _)| ours.clone()));
        if let Some((_, theirs)) = absent.iter().find(|(ours, _)| ["instruction", "prompt"].contains(&ours.as_str())) {
            ensure!(present.is_empty(), "the record has no field {theirs}; its fields are {:?}", first_names(&fields));
        }

        let mut renamed = Map::new();
        for (name, value) in fields {
            let known = if present.is_empty() { Some(&name[..]) } else { self.known_name(&name) };
            if let Some(known) = known
                && !value.is_null()
            {
                renamed.insert(known.to_owned(), value);
            }
        }
        // What is named wins over what else the record could be read as.
        let is_named = |name: &str| present.iter().any(|(ours, _)| ours == name);
        if ["text", "completion", "output"].into_iter().any(is_named) {
            renamed.retain(|name, _| is_named(name) || !Record::MAIN_FIELDS.contains(&name.as_str()));
        }
        if is_named("prompt") && !self.kind.is_text() {
            renamed.shift_remove("instruction");
        }
        Ok(renamed)
    }

    fn text_record(&self, fields: Map<String, Value>) -> Result<Record> {
        // For the error, if it has nothing to train on.
        let names = first_names(&fields);
        let is_main = |name: &str| self.known_name(name).is_some_and(|known| Record::MAIN_FIELDS.contains(&known));
        let empty = fields.iter().find(|(name, value)| value.is_null() && is_main(name)).map(|(name, _)| name.clone());
        let renamed = self.renamed(fields)?;
        let other_objective = if renamed.contains_key("chosen") {
            ". Preferences need --objective dpo"
        } else if renamed.contains_key("prompt") {
            ". --data-columns completion=FIELD names a prompt's reply, and prompts alone need --objective grpo"
        } else {
            ""
        };

        if let Some(record) = Record::from_fields(renamed, self.text_key.as_deref())? {
            return Ok(record);
        }
        if let Some(name) = empty {
            return Err(Error::invalid(format_args!("its {name} has no value; fill that in, or remove the record")));
        }
        let wanted = self.text_key.as_deref().unwrap_or(Record::KINDS);
        Err(Error::invalid(format_args!(
            "the record has no value for {wanted}; its fields are {names:?}, and --json-key names the one to train on, or \
             --data-columns instruction=FIELD output=FIELD a request and its reply{other_objective}"
        )))
    }

    /// After a source's last record: refuses a misspelt field, whose text would be missing from every record.
    pub fn check_all_were_found(&self) -> Result<()> {
        let found = self.found.take();
        // A source of text may be of another kind than those that the columns are for.
        let has_columns = !found.is_empty() || !self.kind.is_text();
        match self.columns.iter().find(|(ours, _)| has_columns && !found.contains(ours)) {
            None => Ok(()),
            Some((ours, theirs)) => {
                Err(Error::invalid(format_args!("no record has the field {theirs} of --data-columns {ours}={theirs}")))
            }
        }
    }
}

/// Parses one value of `--data-columns`.
pub fn column(text: &str) -> Result<(String, String), String> {
    let names = || ["text"].into_iter().chain(Record::FIELDS);
    match text.split_once('=') {
        Some((ours, theirs)) if names().any(|name| name == ours) && !theirs.is_empty() => {
            Ok((ours.into(), theirs.into()))
        }
        _ => Err(format!(
            "it must be NAME=FIELD, with your file's FIELD, and a NAME of: {}",
            Vec::from_iter(names()).join(", ")
        )),
    }
}
