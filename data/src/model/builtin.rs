//! The model and the text that `flatshard train` uses when it is given none.

use serde_json::{Map, Value, json};

use super::files::{CONFIG, ModelFiles, TOKENIZER, TOKENIZER_CONFIG};

pub(crate) const TEXT: &str = include_str!("../../assets/lighthouse.txt");

const END: &str = "<|end|>";

const TEMPLATE: &str = "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}\
                        {% endfor %}{% if add_generation_prompt %}assistant: {% endif %}";

pub(super) fn files() -> ModelFiles {
    let config = json!({
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": 257,
        "hidden_size": 128,
        "intermediate_size": 352,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 128,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": true,
        "bos_token_id": 256,
        "eos_token_id": 256,
    });
    let tokenizer_config =
        json!({ "tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END, "chat_template": TEMPLATE });
    let files = [(CONFIG, config), (TOKENIZER, byte_tokenizer()), (TOKENIZER_CONFIG, tokenizer_config)];
    let texts = files.into_iter().map(|(name, json)| (name.to_owned(), format!("{json:#}\n"))).collect();
    ModelFiles { origin: "the built-in model".to_owned(), texts, ..ModelFiles::default() }
}

/// A `tokenizer.json` in which token n is byte n, and token 256 ends a document.
fn byte_tokenizer() -> Value {
    // The format spells a byte as its Latin-1 character if that is visible, and else as the next one from U+0100 on.
    let mut stand_ins = '\u{100}'..;
    let spelling = |byte: u8| match byte {
        b'!'..=b'~' | 0xA1..=0xAC | 0xAE..=0xFF => Some((char::from(byte).to_string(), json!(byte))),
        _ => stand_ins.next().map(|stand_in| (stand_in.to_string(), json!(byte))),
    };
    let vocab: Map<String, Value> = (0..=u8::MAX).filter_map(spelling).collect();
    let bytes = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false });
    json!({
        "version": "1.0",
        "added_tokens": [{
            "id": 256, "content": END, "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        }],
        "pre_tokenizer": bytes,
        "decoder": bytes,
        "model": { "type": "BPE", "vocab": vocab, "merges": [] },
    })
}
