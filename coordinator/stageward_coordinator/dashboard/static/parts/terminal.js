// What a terminal would show of a printed line.

const CONTROL_CODES = /\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\)|[ -/]*[0-~])|[\x00-\x08\x0b-\x1f\x7f]/g;

/** Returns a line without its colours, and without what it has overwritten. */
export const plain = (text) => (text.split("\r").findLast(Boolean) ?? "").replace(CONTROL_CODES, "");
