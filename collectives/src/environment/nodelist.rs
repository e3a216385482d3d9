//! Slurm's node lists, such as `gpu[007-010,12],login1` or `rack[1-2]-node[01-16]`.

/// The first host of a list, without expanding the rest. The error says what is wrong with the list.
pub(super) fn first_host(list: &str) -> Result<String, &'static str> {
    let mut rest = list.trim().trim_start_matches(',');
    let mut host = String::new();
    while let Some(next) = rest.chars().next() {
        rest = &rest[next.len_utf8()..];
        match next {
            ',' | ' ' => break,
            '[' => {
                let (ranges, after) = rest.split_once(']').ok_or("a bracket is not closed")?;
                let is_number = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
                if !ranges.split(',').all(|range| range.splitn(2, '-').all(is_number)) {
                    return Err("brackets hold something else than numbers and ranges");
                }
                // Kept as text: leading zeros are part of the name.
                host.extend(ranges.chars().take_while(char::is_ascii_digit));
                rest = after;
            }
            _ if next.is_ascii_alphanumeric() || "-_.".contains(next) => host.push(next),
            _ => return Err("it has a character that no host name has"),
        }
    }
    if host.is_empty() { Err("it names no host") } else { Ok(host) }
}
