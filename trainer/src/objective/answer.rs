//! The built-in reward: whether a completion's final answer is the expected one.

/// Whether the final answers agree: as numbers if `expected`'s is one, and else as text in any case and spacing.
pub(super) fn is_right(completion: &str, expected: &str) -> bool {
    let expected = marked_answer(expected).unwrap_or(expected);
    let marked = marked_answer(completion);
    match number(expected) {
        // A marked answer counts only if it is one number, so that listing guesses earns nothing.
        Some(expected) => match marked {
            Some(marked) => numbers(marked) == [expected],
            None => numbers(completion).last() == Some(&expected),
        },
        None => {
            let last_line = completion.lines().rfind(|line| !line.trim().is_empty());
            marked.or(last_line).is_some_and(|answer| plain(answer) == plain(expected))
        }
    }
}

/// What stands in the last `\boxed{}` or `<answer>` tags, or on the line after the last `####`.
fn marked_answer(text: &str) -> Option<&str> {
    let after = |mark: &str| text.rsplit_once(mark).map(|(before, after)| (before.len(), after));
    let boxed = after("\\boxed{").and_then(|(place, rest)| {
        let mut depth = 1;
        let closes = |letter| {
            depth += i32::from(letter == '{') - i32::from(letter == '}');
            depth == 0
        };
        Some((place, &rest[..rest.find(closes)?]))
    });
    let tagged = after("<answer>").and_then(|(place, rest)| Some((place, rest.split_once("</answer>")?.0)));
    let after_hashes = after("####").and_then(|(place, rest)| Some((place, rest.trim_start().lines().next()?)));
    [boxed, tagged, after_hashes].into_iter().flatten().max().map(|(_, answer)| answer)
}

/// Its digits without what does not change the value, such as `1234.5` for `$1,234.50`.
fn number(text: &str) -> Option<String> {
    let text = text.trim().trim_start_matches('$').trim_end_matches('.');
    let (sign, unsigned) = text.strip_prefix('-').map_or(("", text), |rest| ("-", rest));
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let mut groups = whole.split(',');
    let is_grouped = groups.next().is_some_and(|first| !first.is_empty() || !fraction.is_empty())
        && groups.all(|group| group.len() == 3);
    let whole = whole.replace(',', "");
    let is_number = is_grouped && whole.chars().chain(fraction.chars()).all(|letter| letter.is_ascii_digit());
    let digits = format!("{}.{}", whole.trim_start_matches('0'), fraction.trim_end_matches('0'));
    is_number.then(|| if digits == "." { digits } else { format!("{sign}{digits}") })
}

fn numbers(text: &str) -> Vec<String> {
    let words = text.split(|letter: char| !letter.is_ascii_digit() && !",.-".contains(letter));
    let of_word = |word: &str| match number(word.trim_matches(',').trim_end_matches([',', '.', '-'])) {
        Some(whole) => vec![whole],
        // Such as a list or a difference.
        None => word.split([',', '.', '-']).filter_map(number).collect(),
    };
    words.flat_map(of_word).collect()
}

fn plain(text: &str) -> String {
    String::from_iter(text.trim().trim_end_matches('.').split_whitespace()).to_lowercase()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_final_answer_decides() {
        for (completion, expected, is_rewarded) in [
            ("3 + 4 = 7.", "7", true),
            ("7, or perhaps 8", "7", false),
            ("It costs $1,234.50!", "1234.5", true),
            ("1,2,3", "3", true),
            ("10-3", "3", true),
            ("It is -3", "3", false),
            ("It is -3", "-3.0", true),
            ("17", "7", false),
            ("0.0", "0", true),
            ("", "0", false),
            ("12345678901234567891", "12345678901234567890", false),
            ("So \\boxed{72} clips, in 2 months.", "48 + 24 = 72\n#### 72", true),
            ("#### 5 6 72", "72", false),
            ("<answer>1</answer> no: \\boxed{\\frac{1}{2}}", "\\frac{1}{2}", true),
            ("<answer> New  York </answer>", "new york", true),
            ("Let me see.\nParis.\n", "Paris", true),
            ("Not Paris", "Paris", false),
        ] {
            assert_eq!(is_right(completion, expected), is_rewarded, "{completion:?} for {expected:?}");
        }
    }
}
