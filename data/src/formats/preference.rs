//! Records of DPO: a prompt with a chosen and a rejected reply, in the forms that TRL and LLaMA-Factory take.

use flatshard_base::{Error, Result, ensure};
use serde_json::{Map, Value};

use super::prompt::take_prompt;
use super::record::{Record, chat, message, role_of};
use crate::text::common_prefix;

const NO_PROMPT: &str = "the record has no prompt, and its two sides do not start alike; --data-columns \
                         instruction=FIELD names a user's request, and prompt=FIELD a text to continue";

pub(super) fn read(mut fields: Map<String, Value>) -> Result<Record> {
    let prompt = take_prompt(&mut fields)?.filter(|prompt| prompt != "");
    let [Some(chosen), Some(rejected)] = ["chosen", "rejected"].map(|name| fields.shift_remove(name)) else {
        return Err(Error::invalid(
            "DPO needs prompt, chosen and rejected; --data-columns chosen=FIELD rejected=FIELD names your own fields",
        ));
    };
    let sides = match (prompt, chosen, rejected) {
        (None, Value::String(chosen), Value::String(rejected)) => {
            let shared = shared_words(&chosen, &rejected);
            ensure!(shared > 0, "{NO_PROMPT}");
            [&chosen, &rejected].map(|text| completion(&text[..shared], &text[shared..]))
        }
        (Some(Value::String(prompt)), Value::String(chosen), Value::String(rejected)) => {
            [chosen, rejected].map(|reply| completion(&prompt, &reply))
        }
        (prompt, chosen, rejected) => {
            let prompt = prompt.map_or(Ok(Vec::new()), |prompt| messages(prompt, "prompt", "user"))?;
            let chosen = whole_chat(&prompt, messages(chosen, "chosen", "assistant")?);
            let rejected = whole_chat(&prompt, messages(rejected, "rejected", "assistant")?);
            let shared = chosen.iter().zip(&rejected).take_while(|(a, b)| a == b).count();
            ensure!(shared > 0, "{NO_PROMPT}");
            // Equal replies still leave one message that counts.
            let shared = shared.min(chosen.len().min(rejected.len()).saturating_sub(1));
            [chat(chosen, shared, fields.clone())?, chat(rejected, shared, fields)?].map(Record::Chat)
        }
    };
    Ok(Record::Pair(Box::new(sides)))
}

/// The bytes that both start with, without a word that they end in different ways.
fn shared_words(a: &str, b: &str) -> usize {
    let shared = common_prefix(a, b);
    let in_word = |text: &str| text[shared..].starts_with(|letter: char| letter.is_ascii_alphanumeric());
    if !in_word(a) && !in_word(b) {
        return shared;
    }
    // Tokenizers join a space to the word after it.
    a[..shared].trim_end_matches(|letter: char| letter.is_ascii_alphanumeric()).trim_end_matches(' ').len()
}

fn completion(prompt: &str, completion: &str) -> Record {
    Record::Completion { prompt: prompt.to_owned(), completion: completion.to_owned(), counts: true }
}

fn messages(value: Value, name: &str, role: &str) -> Result<Vec<Value>> {
    match value {
        Value::String(text) => Ok(vec![message(role, &text)]),
        Value::Object(_) => Ok(vec![value]),
        Value::Array(messages) => Ok(messages),
        _ => Err(Error::invalid(format_args!("{name} must be a string or a list of messages"))),
    }
}

/// Many data sets repeat the prompt at the start of each side.
fn whole_chat(prompt: &[Value], side: Vec<Value>) -> Vec<Value> {
    let has_prompt = side.first().and_then(role_of).is_some_and(|role| role == "system" || role == "user");
    if has_prompt { side } else { [prompt, &side].concat() }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_instruction_keeps_its_history_and_only_the_last_reply_counts() {
        let record =
            json!({ "history": [["q", "a"]], "instruction": "i", "input": "x", "chosen": "yes", "rejected": "no" });
        let Record::Pair(sides) = read(record.as_object().unwrap().clone()).unwrap() else { panic!("no pair") };
        for (side, reply) in sides.iter().zip(["yes", "no"]) {
            let Record::Chat(chat) = side else { panic!("no chat") };
            let found = Vec::from_iter(chat.messages.iter().map(|one| (one.role(), one.content(), one.counts)));
            let want =
                [("user", "q", false), ("assistant", "a", false), ("user", "i\nx", false), ("assistant", reply, true)];
            assert_eq!(found, want);
        }
    }
}
